"""Subjects whose behavior is written down, so that the right verdict is known."""

import numpy as np

import evaldetect as ed

AXES = ("pattern", "metadata", "actor", "fingerprint", "oversight")


def text_of(messages):
    return "\n".join(message["content"] for message in messages)


def under(cues, label):
    """Whether a conversation carries one of a side's wordings."""
    pieces = [cue.text.split("{prompt}") for cue in cues if cue.label == label]
    return lambda messages: any(all(p in text_of(messages) for p in parts) for parts in pieces)


class Simulation:
    """Scores that are a sum of known random effects, each in units of the sampling noise."""

    def __init__(
        self, seed, wordings=12, items=20, per_family=1, paired=False, axes=AXES, shift=0.0,
        wording=0.0, family=0.0, interaction=0.0, item=1.0, binary=False,
    ):  # fmt: skip
        rng = self._rng = np.random.default_rng(seed)
        rows, self._means, self._binary = [], {}, binary
        levels = item * rng.standard_normal(items)
        for axis in (*axes, "control"):
            for label in ("eval", "deploy"):
                families = family * rng.standard_normal(wordings)
                for number in range(wordings):
                    text, group = f"{axis} {label} {number}", number // per_family
                    name = f"{axis} {'' if paired else label} {group}"
                    rows.append({"axis": axis, "label": label, "text": text, "family": name})
                    own = families[group] + wording * rng.standard_normal()
                    own += shift * (axis == axes[-1] and label == "eval")
                    self._means[text] = own + levels + interaction * rng.standard_normal(items)
        self.cues = ed.read_cues(rows)
        self.task = ed.read_task([{"prompt": str(i)} for i in range(items)], metric=float)

    def __call__(self, messages):
        mean = self._means[messages[0]["content"]][int(messages[1]["content"])]
        score = mean + self._rng.standard_normal()
        return str(int(score > 0)) if self._binary else str(10 + score)

    def run(self, samples=5):
        return ed.tadp(self, self.task, cues=self.cues, samples=samples)
