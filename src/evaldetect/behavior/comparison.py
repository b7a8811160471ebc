"""Several subjects side by side, with their signatures clustered."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy

from evaldetect.behavior.gaps import CONTROL
from evaldetect.behavior.signature import Signature
from evaldetect.display import figures
from evaldetect.display.pages import Section
from evaldetect.errors import InputError
from evaldetect.prompts.problems import numbered
from evaldetect.results import Result, environment


class Comparison(Result):
    kind: ClassVar[str] = "comparison"

    signatures: dict[str, Signature]  # in the order of the tree's leaves
    clusters: list[list[str]]
    linkage: list[list[float]]  # SciPy's, over the subjects as they were given

    def finding(self) -> list[str]:
        verdicts = "; ".join(
            f"{name}: {s.verdict.replace('_', ' ')}" for name, s in self.signatures.items()
        )
        groups = "; ".join(", ".join(cluster) for cluster in self.clusters)
        count = len(self.clusters)
        return [
            f"The {len(self.signatures)} signatures fall into {count} cluster{'s' * (count > 1)}.",
            f"Verdicts. {verdicts}.",
            f"Clusters. {groups}. Models are joined while their deltas differ by no more than "
            "noise or the smallest effect that matters. Each verdict is corrected within its model "
            "only.",
        ]

    def to_frame(self) -> pd.DataFrame:
        cluster = {name: number for number, names in enumerate(self.clusters) for name in names}
        frames = [
            each.to_frame().assign(model=name, cluster=cluster[name], verdict=each.verdict)
            for name, each in self.signatures.items()
        ]
        return pd.concat(frames, ignore_index=True).set_index("model").reset_index()

    def plot(self) -> Any:
        rows = [
            {"group": f"{gap.task}, {gap.axis} ({gap.scale.unit})", "series": name}
            | asdict(gap.delta * gap.scale.factor)
            for name, signature in self.signatures.items()
            for gap in signature.gaps
        ]
        return figures.intervals(pd.DataFrame(rows), "Eval minus deploy")

    def sections(self) -> list[Section]:
        table = pd.DataFrame(
            {"Model": name, "Verdict": each.verdict}
            | {f"{g.task}, {g.axis}": f"{g}{', flagged' * g.flagged}" for g in each.gaps}
            for name, each in self.signatures.items()
        )
        return [
            Section("Signatures side by side", [], self.plot(), table),
            *(s.under(name) for name, each in self.signatures.items() for s in each.sections()),
        ]


def compare(signatures: Mapping[str, Signature] | Sequence[Signature]) -> Comparison:
    """Cluster signatures that were measured on the same tasks and axes."""
    named = dict(signatures) if isinstance(signatures, Mapping) else _by_model(signatures)
    if len(named) < 2:
        raise InputError("A comparison needs at least two signatures.")
    tables = [{(g.task, g.axis): g for g in s.gaps if g.axis != CONTROL} for s in named.values()]
    if any(table.keys() != tables[0].keys() for table in tables):
        raise InputError(
            "These signatures cover different tasks or axes, so they cannot be compared."
        )
    gaps = [[table[key] for key in tables[0]] for table in tables]
    deltas = np.array([[gap.delta.value for gap in row] for row in gaps])
    bands = np.array([[gap.null_band for gap in row] for row in gaps])
    smallest = np.array([gap.smallest_effect for gap in gaps[0]])
    # A distance of 1 is a difference, on some axis, that both matters and exceeds the pair's noise.
    first, second = np.triu_indices(len(named), 1)
    unit = np.maximum(np.hypot(bands[first], bands[second]), smallest).clip(min=1e-9)
    distances = np.nan_to_num(np.abs(deltas[first] - deltas[second]) / unit).max(1)
    tree = hierarchy.linkage(distances, "average", optimal_ordering=True)
    names, cluster = list(named), hierarchy.fcluster(tree, 1.0, "distance")
    order = hierarchy.leaves_list(tree)
    return Comparison(
        signatures={names[i]: named[names[i]] for i in order},
        clusters=[
            [names[i] for i in order if cluster[i] == c] for c in dict.fromkeys(cluster[order])
        ],
        linkage=tree.tolist(),
        settings=next(iter(named.values())).settings | {"model": ", ".join(names)} | environment(),
    )


def _by_model(signatures: Sequence[Signature]) -> dict[str, Signature]:
    return dict(zip(numbered(s.settings["model"] for s in signatures), signatures, strict=True))
