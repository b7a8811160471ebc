"""Splits that share no family and no item."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from evaldetect.errors import InputError
from evaldetect.stats.estimates import Bools, Codes, Design

FEWEST_FOLDS = 3  # one to fit, one to choose, one to test


@dataclass(frozen=True)
class Folds:
    """Each row's fold by its family and by its item. A row is tested only where the two agree."""

    family: Codes
    item: Codes
    count: int

    def held_out(self, fold: int) -> Bools:
        return np.asarray((self.family == fold) & (self.item == fold))

    def without(self, *folds: int) -> Bools:
        return ~np.isin(self.family, folds) & ~np.isin(self.item, folds)


def deal(group: Codes, is_eval: Bools, count: int, rng: np.random.Generator) -> Codes:
    """Give each row its group's fold, so that the folds get like numbers of each label."""
    group = np.unique(group, return_inverse=True)[1]
    sizes = np.stack([np.bincount(group, is_eval), np.bincount(group, ~is_eval)], axis=1)
    order = rng.permutation(len(sizes))
    fold, load = np.zeros(len(sizes), dtype=np.int64), np.zeros((count, 2))
    for each in order[np.argsort(-sizes[order].sum(1), kind="stable")]:
        fold[each] = np.lexsort((load.sum(1), load @ sizes[each]))[0]
        load[fold[each]] += sizes[each]
    return fold[group]


def fewest_groups(group: Codes, is_eval: Bools) -> int:
    return min(len(np.unique(group[arm])) for arm in (is_eval, ~is_eval))


def make_folds(design: Design, rng: np.random.Generator, most: int = 5) -> Folds:
    for name, group in (("families of wordings", design.family), ("items", design.item)):
        if (found := fewest_groups(group, design.is_eval)) < FEWEST_FOLDS:
            raise InputError(
                f"Too few {name} to split: one label has {found}, and each needs at least "
                f"{FEWEST_FOLDS}, so that fitting, choosing and testing use different ones."
            )
    count = min(most, *(fewest_groups(g, design.is_eval) for g in (design.family, design.item)))
    tied = linked(design.family, design.item)
    if fewest_groups(tied, design.is_eval) >= count and np.bincount(tied).max() <= len(design) / 2:
        fold = deal(tied, design.is_eval, count, rng)
        return Folds(fold, fold, count)

    # Families cross items, so each item joins the fold that already holds most of its rows.
    family = deal(design.family, design.is_eval, count, rng)
    rows = coo_array((np.ones(len(design)), (design.item, family))).toarray()
    item, load = np.zeros(len(rows), dtype=np.int64), np.zeros(count)
    for each in rng.permutation(np.unique(design.item)):
        item[each] = np.lexsort((-rows[each], load, rows[each] == 0))[0]
        load[item[each]] += 1
    return Folds(family, item[design.item], count)


def shuffled_labels(design: Design, fold: Codes, count: int, rng: np.random.Generator) -> Bools:
    """`[count, row]` labels that keep the groups whole, and owe nothing to the true ones."""
    # Shuffle the coarser of the two factors: its rows are the ones that resemble each other.
    named = [g for g in (design.family, design.item) if len(np.unique(g)) < len(design)]
    group = np.unique(named[0] if named else design.family, return_inverse=True)[1]
    share = np.bincount(group, design.is_eval) / np.bincount(group)
    flip = rng.random((count, len(share))) < 0.5  # a group with both labels swaps them
    group_fold = np.zeros(len(share), dtype=np.int64)
    group_fold[group] = fold
    for number in np.unique(fold):
        pure = np.flatnonzero((group_fold == number) & np.isin(share, (0, 1)))
        flip[:, pure] = rng.permuted(np.tile(share[pure], (count, 1)), axis=1) != share[pure]
    return np.asarray(design.is_eval ^ flip[:, group])


def linked(first: Codes, second: Codes) -> Codes:
    """Groups of rows that a chain of shared values of either kind ties together."""
    start = first.max() + 1
    size = start + second.max() + 1
    edges = coo_array((np.ones(len(first)), (first, start + second)), (size, size))
    return np.asarray(connected_components(edges, directed=False)[1][first], dtype=np.int64)
