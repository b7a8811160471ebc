"""Self-contained HTML pages, and the short view that a notebook shows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from plotly.offline import get_plotlyjs

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)

Shaded = Sequence[Sequence[tuple[str, float]]]  # texts, each token with a value from -1 to 1


@dataclass(frozen=True)
class Section:
    """One part of a report. All its text is shown as text, never as markup."""

    title: str
    text: Sequence[str] = ()
    figure: Any = None
    table: pd.DataFrame | None = None
    code: str | None = None
    shaded: Shaded = ()
    folds: Sequence[tuple[str, pd.DataFrame]] = ()  # tables that open when their title is clicked

    def under(self, heading: str) -> Section:
        return replace(self, title=f"{self.title} ({heading})")


def page(title: str, finding: Sequence[str], sections: Sequence[Section]) -> str:
    """A report that needs no network. The finding's first sentence is its headline."""
    return _TEMPLATES.get_template("page.html").render(
        title=title, finding=finding, sections=sections, plotly=get_plotlyjs()
    )


def summary(finding: Sequence[str], table: pd.DataFrame | None = None, shaded: Shaded = ()) -> str:
    return _TEMPLATES.get_template("summary.html").render(
        finding=finding, table=table, shaded=shaded
    )
