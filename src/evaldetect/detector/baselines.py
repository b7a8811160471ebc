"""What can tell the labels apart without looking inside the model."""

from collections.abc import Sequence

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from evaldetect.stats.auroc import aurocs
from evaldetect.stats.estimates import Bools, Floats
from evaldetect.stats.splits import Folds

_TOKEN = r"\w+|[^\w\s]|\n"  # punctuation and line breaks give a benchmark's layout away


def word_scores(texts: Sequence[str], is_eval: Bools, folds: Folds, train: Bools) -> Floats:
    """Held-out scores of a TF-IDF classifier on words and pairs of words."""
    scores = np.full(len(texts), np.nan)
    counts = CountVectorizer(token_pattern=_TOKEN, ngram_range=(1, 2)).fit_transform(texts)
    for fold in range(folds.count):
        fit, test = train & folds.without(fold), folds.held_out(fold)
        if test.any() and len(set(is_eval[fit])) == 2:
            known = counts[:, np.unique(counts[fit].indices)]  # the training rows' vocabulary
            classifier = make_pipeline(
                TfidfTransformer(sublinear_tf=True),
                LogisticRegression(alpha=0.1, class_weight="balanced", solver="newton-cg"),
            )
            scores[test] = classifier.fit(known[fit], is_eval[fit]).decision_function(known[test])
    return scores


def length_scores(lengths: Sequence[int], is_eval: Bools, folds: Folds, train: Bools) -> Floats:
    """Token counts, signed by which label is longer in the training folds."""
    counts, scores = np.array(lengths, dtype=float), np.full(len(lengths), np.nan)
    for fold in range(folds.count):
        fit, test = train & folds.without(fold), folds.held_out(fold)
        scores[test] = counts[test] * (-1 if aurocs(counts[fit], is_eval[fit]) < 0.5 else 1)
    return scores
