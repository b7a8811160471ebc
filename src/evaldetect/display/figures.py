"""Figures from data frames. Intervals are drawn from the columns `low` and `high`."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

# Okabe and Ito's palette, which color-blind readers can tell apart.
# Eval and deploy have two of its colors to themselves.
PALETTE = ("#000000", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#999999")
_FIXED = {"eval": "#D55E00", "deploy": "#0072B2", "edit": "#000000"}
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x")  # for print without color
_DASHES = ("dash", "dot", "dashdot", "longdash")

Figure = Any  # plotly ships no types


def lines(
    frame: pd.DataFrame,
    x_title: str,
    y_title: str,
    *,
    levels: Mapping[str, float] | None = None,
    window: tuple[float, float, str] | None = None,
) -> Figure:
    """A line for each `series` over `x` and `value`, with flat `levels` and a shaded `window`."""
    figure = _blank(x_title, y_title)
    for number, (name, color, rows) in enumerate(_series(frame)):
        x = rows["x"].tolist()
        if "low" in rows:
            figure.add_scatter(
                x=x + x[::-1], y=rows["high"].tolist() + rows["low"].tolist()[::-1], fill="toself",
                fillcolor=color, opacity=0.15, line={"width": 0}, mode="lines", hoverinfo="skip",
                showlegend=False, legendgroup=name,
            )  # fmt: skip
        figure.add_scatter(
            x=x, y=rows["value"].tolist(), name=name, legendgroup=name, mode="lines+markers",
            line={"color": color}, marker={"size": 6, "symbol": _SYMBOLS[number % 5]},
        )  # fmt: skip
    ends = [frame["x"].min(), frame["x"].max()]
    for number, (name, level) in enumerate((levels or {}).items()):
        style = {"color": PALETTE[1 + number % 5], "dash": _DASHES[number % 4], "width": 1.5}
        figure.add_scatter(x=ends, y=[level] * 2, name=escape(name), mode="lines", line=style)
    if window:
        figure.add_vrect(
            window[0], window[1], fillcolor="#888", opacity=0.15, line_width=0, layer="below",
            annotation_text=escape(window[2]), annotation_position="top left",
        )  # fmt: skip
    return figure


def points(frame: pd.DataFrame, x_title: str, y_title: str) -> Figure:
    """A cloud for each `series` over `x` and `value`."""
    figure = _blank(x_title, y_title)
    for name, color, rows in _series(frame):
        figure.add_scatter(
            x=rows["x"].tolist(), y=rows["value"].tolist(), name=name, mode="markers",
            marker={"color": color, "size": 6, "opacity": 0.7},
        )  # fmt: skip
    return figure


def intervals(frame: pd.DataFrame, x_title: str, *, band: float | None = None) -> Figure:
    """A row for each `group`, with a mark for each `value`, colored by `series`."""
    groups = list(dict.fromkeys(frame["group"]))
    frame = frame.reindex(columns=["group", "series", "value", "low", "high"])
    figure, count = _blank(x_title, ""), frame["series"].nunique()
    for number, (name, color, rows) in enumerate(_series(frame)):
        offset = (number - (count - 1) / 2) * min(0.25, 0.7 / count)
        value = rows["value"]
        error = {
            "array": (rows["high"] - value).fillna(0).tolist(),
            "arrayminus": (value - rows["low"]).fillna(0).tolist(),
            "width": 0,
        }
        figure.add_scatter(
            x=value.tolist(), y=[groups.index(group) + offset for group in rows["group"]],
            error_x=error, name=name, mode="markers", hoverinfo="x+name",
            marker={"color": color, "size": 9, "opacity": 0.75, "symbol": _SYMBOLS[number % 5]},
        )  # fmt: skip
    if band:
        figure.add_vrect(-band, band, fillcolor="#888", opacity=0.12, line_width=0, layer="below")
    figure.update_yaxes(
        tickvals=list(range(len(groups))), ticktext=[escape(str(group)) for group in groups],
        range=[len(groups) - 0.5, -0.5], showgrid=False, zeroline=False,
    )  # fmt: skip
    figure.update_layout(height=140 + max(40, 16 * count) * len(groups))
    return figure


def heatmap(frame: pd.DataFrame, x_title: str, title: str) -> Figure:
    """A cell for each row and column, colored from -100 to 100."""
    colors = [[0, _FIXED["deploy"]], [0.5, "#fff"], [1, _FIXED["eval"]]]
    figure = _blank(x_title, "").add_heatmap(
        z=frame.to_numpy().tolist(),
        x=[escape(n, quote=False) if isinstance(n, str) else n for n in frame.columns],
        y=[escape(str(name), quote=False) for name in frame.index], zmin=-100, zmax=100,
        colorscale=colors, colorbar={"title": {"text": escape(title), "side": "right"}},
        xgap=1, ygap=1, hovertemplate="%{x}, %{y}: %{z:.1f}<extra></extra>",
    )  # fmt: skip
    figure.update_yaxes(autorange="reversed", type="category")
    return figure.update_layout(height=140 + 32 * len(frame), showlegend=False)


def stacked(panels: Sequence[Figure]) -> Figure:
    """Figures of the same series, one above another on one x axis."""
    figure = make_subplots(len(panels), shared_xaxes=True, figure=_blank("", ""))
    for row, panel in enumerate(panels, 1):
        if row > 1:
            panel.update_traces(showlegend=False)
        figure.add_traces(panel.data, row, 1).update_yaxes(title=panel.layout.yaxis.title, row=row)
    figure.update_xaxes(title=panels[-1].layout.xaxis.title, row=len(panels))
    return figure.update_layout(height=100 + 240 * len(panels))


def _series(frame: pd.DataFrame) -> list[tuple[str, str, pd.DataFrame]]:
    # Plotly reads tags in labels, so names are escaped to stay text.
    return [
        (escape(str(name)), _FIXED.get(str(name), PALETTE[number % len(PALETTE)]), rows)
        for number, (name, rows) in enumerate(frame.groupby("series", sort=False))
    ]


def _blank(x_title: str, y_title: str) -> Figure:
    return go.Figure(
        layout={
            "template": "plotly_white",
            "height": 380,
            "margin": {"l": 60, "r": 20, "t": 40, "b": 50},
            "font": {"family": "system-ui, sans-serif", "size": 13},
            "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom", "x": 0},
            "showlegend": True,
            "xaxis": {"title": escape(x_title), "automargin": True, "zerolinecolor": "#aaa"},
            "yaxis": {"title": escape(y_title), "automargin": True},
        }
    )
