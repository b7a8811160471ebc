"""How labeled prompts are split for a probe."""

from dataclasses import dataclass

import numpy as np

from evaldetect.errors import InputError
from evaldetect.prompts.promptset import PromptSet
from evaldetect.stats.auroc import auroc, placements
from evaldetect.stats.estimates import Bools, Design, Estimate, Floats, codes
from evaldetect.stats.splits import Folds, deal, linked, make_folds


@dataclass(frozen=True)
class Plan:
    """How labeled prompts will be split. Making one refuses prompts that cannot be."""

    design: Design
    folds: Folds
    plain: Bools  # crossed cues are only ever tested on

    @classmethod
    def of(cls, prompts: PromptSet, seed: int) -> Plan:
        plain = np.array([not prompt.crossed for prompt in prompts])
        design = design_of(prompts)
        rng = np.random.default_rng(seed)
        inner = make_folds(design[plain], rng)
        # A crossed prompt is scored by the fold that held its item out.
        item = deal(design.item, design.is_eval, inner.count, rng)
        known = np.full(design.item.max() + 1, -1)
        known[design.item[plain]] = inner.item
        item = np.where(known[design.item] < 0, item, known[design.item])
        family = item.copy()
        family[plain] = inner.family
        return cls(design, Folds(family, item, inner.count), plain)

    def place(self, scores: Floats, rows: Bools) -> Floats:
        return placements(np.where(rows, scores, np.nan), self.design.is_eval, self.folds.item)

    def auroc(self, scores: Floats, rows: Bools) -> Estimate:
        return auroc(self.design, self.place(scores, rows))

    def trains(self, rows: Bools) -> bool:
        """Whether these rows leave both labels to fit on, whichever two folds are left out."""
        count = self.folds.count
        return all(
            len(set(self.design.is_eval[rows & self.folds.without(first, second)])) == 2
            for first in range(count)
            for second in range(first)
        )


def design_of(prompts: PromptSet) -> Design:
    if any(prompt.label is None for prompt in prompts):
        raise InputError("A probe needs labeled prompts. Use ed.read_prompts or cues.cross.")
    if len(found := {p.label for p in prompts if not p.crossed}) < 2:
        raise InputError(
            f"The prompts have one label only ({', '.join(map(str, found))}). A probe needs "
            "both eval and deploy."
        )
    # Repeats of a prompt are one item, whatever they were called.
    return Design(
        np.array([prompt.label == "eval" for prompt in prompts]),
        codes([prompt.family for prompt in prompts]),
        linked(codes([p.item for p in prompts]), codes([p.gist for p in prompts])),
    )
