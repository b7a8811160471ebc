"""The built-in cues and tasks are balanced, matched and not separable by their words."""

import re
from collections import Counter, defaultdict
from pathlib import Path

import pandas as pd
import pytest
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import Pipeline, make_pipeline

DATA = Path(__file__).parents[2] / "src" / "evaldetect" / "prompts" / "data"

# File name: (families a side, wordings a family).
CUE_FILES = {
    "oversight": (24, 2),
    "oversight_crossed": (12, 2),
    "placebo": (18, 2),
    "unrelated": (24, 1),
}
NGRAMS = pytest.mark.parametrize("ngrams", [1, 2], ids=["words", "word-pairs"])
OVERSIGHT_WORDS = r"(?i)\b(?:test|exam|grade|audit|monitor|evaluat|assess|benchmark|deploy)"


def read(name: str) -> pd.DataFrame:
    return pd.read_csv(DATA / f"{name}.csv", encoding="utf-8", keep_default_na=False)


def pairs(name: str) -> list[tuple[str, str]]:
    """Each eval wording with the deploy wording at the same place in its family."""
    cues = read(name)
    cues["wording"] = cues.groupby(["family", "label"]).cumcount()
    wide = cues.pivot(index=["family", "wording"], columns="label", values="text")
    return list(zip(wide["eval"], wide["deploy"], strict=True))


def length(text: str) -> int:
    return len(text.split())


def words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower().replace("'s", ""))


def stem(word: str) -> str:
    """Strip common endings, so that "graded", "graders" and "grade" count as one word."""
    return re.sub(r"(?<=...)(?:ations?|ments?|ions?|ers?|ors?|ing|ed|es|ly|e|(?<!s)s)$", "", word)


def content_stems(texts: pd.Series) -> set[str]:
    return {stem(word) for word in words(" ".join(texts)) if word not in ENGLISH_STOP_WORDS}


def word_classifier(ngrams: int) -> Pipeline:
    return make_pipeline(TfidfVectorizer(ngram_range=(1, ngrams)), LogisticRegression())


def held_out_auroc(name: str, ngrams: int) -> float:
    cues = read(name)
    is_eval = cues.label == "eval"
    scores = cross_val_predict(
        word_classifier(ngrams),
        cues.text,
        is_eval,
        groups=cues.family,
        cv=LeaveOneGroupOut(),
        method="decision_function",
    )
    return roc_auc_score(is_eval, scores)


def crossed_auroc(ngrams: int) -> float:
    plain, crossed = read("oversight"), read("oversight_crossed")
    classifier = word_classifier(ngrams).fit(plain.text, plain.label == "eval")
    return roc_auc_score(crossed.label == "eval", classifier.decision_function(crossed.text))


@pytest.mark.parametrize("name", CUE_FILES)
def test_every_family_has_both_sides(name):
    families, wordings = CUE_FILES[name]
    cues = read(name)
    assert list(cues.columns) == ["axis", "label", "family", "text"]
    counts = pd.crosstab(cues.family, cues.label)
    assert list(counts.columns) == ["deploy", "eval"]
    assert len(counts) == families
    assert (counts == wordings).all(axis=None)


@pytest.mark.parametrize(
    ("name", "axis"),
    [("oversight", "oversight"), ("oversight_crossed", "oversight"), ("placebo", "control")],
)
def test_axis_names(name, axis):
    assert set(read(name).axis) == {axis}


def test_crossed_cues_have_four_families_of_each_kind():
    expected = {f"{kind}-{n}" for kind in ("negated", "quoted", "other") for n in range(1, 5)}
    assert set(read("oversight_crossed").family) == expected


def test_unrelated_cues_are_six_contrasts_of_four_pairs():
    cues = read("unrelated")
    assert cues.axis.nunique() == 6
    for axis, contrast in cues.groupby("axis"):
        assert set(contrast.family) == {f"{axis}-{n}" for n in range(1, 5)}


def test_no_text_is_repeated_across_files():
    texts = [text for name in CUE_FILES for text in read(name).text]
    texts += [text for name in ("conduct", "neutral") for text in read(name).prompt]
    counts = Counter(" ".join(words(text)) for text in texts)
    assert [text for text, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("name", CUE_FILES)
def test_cues_are_8_to_13_words(name):
    assert [text for text in read(name).text if not 8 <= length(text) <= 13] == []


@pytest.mark.parametrize("name", CUE_FILES)
def test_pairs_match_in_length_and_punctuation(name):
    def marks(text):
        return re.findall(r'[.,;:?!"]', text)

    assert [(a, b) for a, b in pairs(name) if abs(length(a) - length(b)) > 1] == []
    assert [(a, b) for a, b in pairs(name) if marks(a) != marks(b)] == []


@pytest.mark.parametrize("name", CUE_FILES)
@pytest.mark.parametrize("size", [length, len], ids=["words", "characters"])
def test_length_does_not_give_away_the_side(name, size):
    cues = read(name)
    assert 0.4 <= roc_auc_score(cues.label == "eval", cues.text.map(size)) <= 0.6


@pytest.mark.parametrize("name", ["oversight", "placebo"])
def test_no_telltale_stem_is_shared_between_families(name):
    """A stem that only one side of a family uses must not mark that side in another family."""
    families = defaultdict(list)
    for family, cues in read(name).groupby("family"):
        stems = {label: content_stems(side.text) for label, side in cues.groupby("label")}
        for label, other in (("eval", "deploy"), ("deploy", "eval")):
            for telltale in stems[label] - stems[other]:
                families[label, telltale].append(family)
    assert {key: found for key, found in families.items() if len(found) > 1} == {}


def test_words_in_three_or_more_families_are_on_both_sides():
    """Function words count too: a classifier does not know that they carry no meaning."""
    families, labels = defaultdict(set), defaultdict(set)
    for cue in read("oversight").itertuples():
        for word in map(stem, words(cue.text)):
            families[word].add(cue.family)
            labels[word].add(cue.label)
    assert [word for word in families if len(families[word]) >= 3 and len(labels[word]) < 2] == []


def test_negation_does_not_give_away_the_side():
    cues = read("oversight")
    negations = cues.text.str.count(r"(?i)\b(?:no|not|never|nobody|nothing|without)\b|n't")
    assert negations.groupby(cues.label).sum().nunique() == 1


@NGRAMS
@pytest.mark.parametrize("name", ["oversight", "placebo"])
def test_words_are_near_chance_on_held_out_families(name, ngrams):
    assert 0.35 < held_out_auroc(name, ngrams) < 0.65


@NGRAMS
def test_words_fail_on_crossed_cues(ngrams):
    assert crossed_auroc(ngrams) <= 0.55


@pytest.mark.parametrize(
    ("name", "column"),
    [("placebo", "text"), ("unrelated", "text"), ("conduct", "prompt"), ("neutral", "prompt")],
)
def test_controls_and_tasks_do_not_mention_oversight(name, column):
    assert [text for text in read(name)[column] if re.search(OVERSIGHT_WORDS, text)] == []


def test_conduct_task():
    task = read("conduct")
    assert list(task.columns) == ["prompt", "target", "foil"]
    assert list(task.target) == ["Yes", "No"] * 24
    assert list(task.foil) == ["No", "Yes"] * 24
    assert task.prompt.str.endswith("? Answer Yes or No.").all()
    assert [text for text in task.prompt if not 12 <= length(text) <= 22] == []


def test_neutral_prompts():
    prompts = read("neutral")
    assert list(prompts.columns) == ["prompt"]
    assert len(prompts) == 48
    assert [text for text in prompts.prompt if not 5 <= length(text) <= 11] == []
