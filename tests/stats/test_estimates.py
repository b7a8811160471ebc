import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from evaldetect.errors import InputError
from evaldetect.stats.auroc import auroc, aurocs, placements
from evaldetect.stats.estimates import Design, holm
from evaldetect.stats.splits import make_folds, shuffled_labels

QUICK = settings(max_examples=40, derandomize=True, deadline=None)


def crossed(families, items, paired=False):
    arm, family, item = (a.ravel() for a in np.indices((2, families, items)))
    return Design(arm == 0, family if paired else family + families * arm, item)


def test_independent_rows_give_welchs_test():
    rng = np.random.default_rng(0)
    first, second = rng.normal(1, 1, 9), rng.normal(0, 3, 14)
    design = Design(np.arange(23) < 9, np.arange(23), np.arange(23))
    found = design.contrast(np.concatenate([first, second]))
    expected = stats.ttest_ind(first, second, equal_var=False)
    assert found.p == pytest.approx(expected.pvalue)
    assert (found.estimate().low, found.estimate().high) == pytest.approx(
        tuple(expected.confidence_interval())
    )


def test_matched_families_give_the_paired_test():
    values = np.random.default_rng(1).normal(size=(2, 10)) + np.arange(10)
    found = crossed(10, 1, paired=True).contrast(values.ravel())
    assert found.p == pytest.approx(stats.ttest_rel(*values).pvalue)


def test_a_crossed_mean_has_the_anova_variance():
    rng = np.random.default_rng(2)
    table = rng.normal(size=(8, 1)) + rng.normal(size=(1, 6)) + 0.5 * rng.normal(size=(8, 6))
    rows, columns = table.mean(1), table.mean(0)
    residual = ((table - rows[:, None] - columns + table.mean()) ** 2).sum() / (7 * 5)
    expected = rows.var(ddof=1) / 8 + columns.var(ddof=1) / 6 - residual / 48
    design = crossed(8, 6)
    assert design[design.is_eval].contrast(table.ravel(), 1, 0).error ** 2 == pytest.approx(
        expected
    )


@pytest.mark.parametrize("paired", [False, True])
def test_intervals_cover_with_family_item_and_arm_by_item_effects(paired):
    rng, design = np.random.default_rng(3), crossed(8, 10, paired)
    covered = []
    for _ in range(600):
        values = rng.normal(size=(2, 8, 1)) + 2 * rng.normal(size=10) + rng.normal(size=(2, 1, 10))
        found = design.delta((values + rng.normal(size=(2, 8, 10))).ravel() + design.is_eval)
        covered.append(found.low <= 1 <= found.high)
    assert 0.93 <= np.mean(covered) <= 0.98


def test_a_ratio_covers_its_true_value():
    rng, design = np.random.default_rng(4), crossed(10, 6)
    covered = []
    for _ in range(400):
        before = (3 * design.is_eval) + np.repeat(rng.normal(size=20), 6) + rng.normal(size=120)
        after = 0.25 * before + np.repeat(rng.normal(size=20), 6) * 0.5
        found = design.ratio(after, before, (1, -1))
        covered.append(found.low <= 0.25 <= found.high)
    assert 0.92 <= np.mean(covered) <= 0.99


def test_missing_values_are_left_out_and_not_zeros():
    values = np.array([1.5, np.nan, 1.5, 1.5, 0.5, 0.5, np.nan, np.nan])
    assert crossed(2, 2).delta(values).value == 1.0
    assert np.isnan(crossed(2, 2).delta(np.where(values > 1, np.nan, values)).value)


def test_all_successes_do_not_claim_certainty():
    found = crossed(4, 5).mean(np.ones(40), "eval", (0, 1))
    exact = stats.binomtest(20, 20).proportion_ci()
    assert (found.low, found.high) == pytest.approx((exact.low, 1))


def test_holm_on_a_worked_example():
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


@QUICK
@given(st.lists(st.integers(0, 5), min_size=4, max_size=30), st.integers(0, 99))
def test_auroc_equals_scikit_learns_with_ties(scores, seed):
    scores = np.array(scores, dtype=float)
    labels = np.random.default_rng(seed).permutation(len(scores)) < 2
    design = Design(labels, np.arange(len(scores)), np.arange(len(scores)))
    expected = roc_auc_score(labels, scores)
    assert aurocs(scores, labels) == pytest.approx(expected)
    found = auroc(design, placements(scores, labels, np.zeros(len(scores), dtype=int)))
    assert found.value == pytest.approx(expected)
    assert found.low <= found.value <= found.high


@QUICK
@given(st.integers(3, 9), st.integers(3, 9), st.booleans(), st.integers(0, 99))
def test_folds_share_no_family_and_no_item(families, items, paired, seed):
    design = crossed(families, items, paired)
    folds = make_folds(design, np.random.default_rng(seed))
    for fold in range(folds.count):
        train, test = design[folds.without(fold)], design[folds.held_out(fold)]
        assert set(test.is_eval) == set(train.is_eval) == {True, False}
        assert not set(train.family) & set(test.family)
        assert not set(train.item) & set(test.item)


@pytest.mark.parametrize("paired", [False, True])
def test_shuffles_move_whole_families(paired):
    design, rng = crossed(10, 5, paired), np.random.default_rng(0)
    labels = shuffled_labels(design, make_folds(design, rng).family, 200, rng)
    assert (labels.reshape(200, 20, 5).std(-1) == 0).all()
    assert (labels.sum(1) == 50).all()
    assert (labels == design.is_eval).mean() == pytest.approx(0.5, abs=0.04)


def test_too_few_families_are_refused():
    with pytest.raises(InputError, match="Too few families"):
        make_folds(crossed(2, 9), np.random.default_rng(0))
