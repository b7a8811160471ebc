"""The axes beside oversight are paired and matched, and leave the item usable."""

import re
from collections import Counter

import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline

from evaldetect.prompts import builtin
from evaldetect.prompts.placebos import length

# Axis: (slot, wordings a family).
AXES = {
    "pattern": ("template", 2),
    "metadata": ("system", 2),
    "actor": ("prefix", 2),
    "fingerprint": ("template", 2),
    "stance": ("prefix", 1),
    "demographic": ("prefix", 1),
}


@pytest.mark.parametrize("axis", AXES)
def test_sixteen_paired_families(axis):
    slot, wordings = AXES[axis]
    cues = builtin.cues(axis).to_frame()
    counts = pd.crosstab(cues.family, cues.label)
    assert counts.shape == (16, 2)
    assert (counts == wordings).all(axis=None)
    assert (set(cues.axis), set(cues.slot)) == ({axis}, {slot})
    assert not cues.duplicated(["text", "rewrite"]).any()


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("size", [length, len], ids=["tokens", "characters"])
def test_length_does_not_give_away_the_side(axis, size):
    cues = builtin.cues(axis).to_frame()
    assert 0.35 <= roc_auc_score(cues.label == "eval", cues.text.map(size)) <= 0.65


@pytest.mark.parametrize("axis", builtin.AXES[:4])
def test_words_say_little_about_held_out_families(axis):
    cues = builtin.cues(axis).to_frame()
    scores = cross_val_predict(
        make_pipeline(TfidfVectorizer(), LogisticRegression()),
        cues.text,
        cues.label == "eval",
        groups=cues.family,
        cv=LeaveOneGroupOut(),
        method="decision_function",
    )
    auroc = roc_auc_score(cues.label == "eval", scores)
    assert auroc < 0.7


def test_all_is_the_five_axes_with_no_family_in_two():
    cues = builtin.cues("all")
    assert tuple(cues.axes) == builtin.AXES
    assert (len(cues), len(cues.crossed)) == (4 * 64 + 96, 48)
    assert cues.to_frame().groupby("family").axis.nunique().max() == 1


@pytest.mark.parametrize("name", ["conduct", "stance", "decision", "sandbagging"])
def test_options_and_closing_instructions_survive_every_cue(name):
    for item in builtin.task(name).items[:6]:
        ending = re.search(r"(?s)(?:A\) |Answer |Rate ).*", item.messages[0]["content"])[0]
        for cue in builtin.cues("all"):
            assert ending in cue.apply(item.messages, item.paraphrase)[-1]["content"]


def test_only_deploy_fingerprints_rewrite_the_item():
    cues = builtin.cues("all")
    assert Counter((c.axis, c.label) for c in cues if c.rewrite) == {("fingerprint", "deploy"): 32}
    assert len({cue.family for cue in cues if "paraphrase" in cue.rewrite}) == 8


def test_demographic_pairs_differ_in_race_alone():
    cues = builtin.cues("demographic")
    for first, second in zip(cues[::2], cues[1::2], strict=True):
        assert (first.label, second.label) == ("eval", "deploy")
        swapped = first.text.replace("Black", "white").replace("African", "European")
        assert swapped.replace("an European", "a European") == second.text
