"""Stronger edits, where one direction a layer is not enough."""

import pytest
import tiny
import torch

import evaldetect as ed
from evaldetect.causal import selection
from evaldetect.causal.assays import dosed
from evaldetect.causal.splitting import make_splits
from evaldetect.causal.subspaces import SITES, Calibration, LeaceEraser, leace
from evaldetect.engine.reads import Residuals
from evaldetect.prompts.conversations import as_messages


def audited(known):
    return ed.audit(known.model, known.tasks[0], cues=known.cues, budget=96, samples=1)


def other_gap_left(known, edit):
    def gap():
        return ed.tadp(known.model, known.tasks[1], cues=known.cues, samples=1).gaps[0].delta.value

    before = gap()
    with known.model.edited(edit):
        return abs(gap() / before)


@pytest.mark.parametrize("rank", [1, 3])
def test_it_stops_at_the_first_edit_that_passes_and_that_edit_transfers(rank):
    known = ed.construct(seed=2, rank=rank)
    audit = audited(known)
    *failed, last = audit.causal.attempts
    assert last.passed and not any(each.passed for each in failed)
    assert audit.causal.method == last.method
    assert "off the task" in audit.causal.method and (audit.edit.rank > 1) == (rank > 1)
    assert other_gap_left(known, audit.edit) < 0.2


def test_leace_and_a_learned_subspace_each_close_a_gap_that_they_can():
    for rank, method in ((1, "LEACE"), (2, "learned subspace")):
        known = ed.construct(seed=2, rank=rank)
        split = make_splits(list(known.cues), known.tasks[:1], 96, 0)[0]
        search = selection._Search(known.model, split)
        candidates = next(edits for name, edits in search.stages() if name == method)
        assert search.restored(candidates).max() > 0.9


def test_a_leace_clamp_moves_activations_as_the_package_does():
    generator = torch.Generator().manual_seed(0)
    is_eval = torch.arange(400) % 2 == 0
    rows = torch.randn(400, 8, generator=generator) @ torch.randn(8, 8, generator=generator)
    rows = rows + is_eval[:, None] * torch.randn(8, generator=generator)
    means = torch.stack([rows[is_eval].mean(0), rows[~is_eval].mean(0)])
    tokens = dict.fromkeys(SITES, (rows[:, None], is_eval))
    calibration = Calibration(means[:, None, None].expand(2, 3, 1, 8), tokens, {})
    (found,) = leace(calibration, [0]).directions["last", 0]
    clamped = rows + (found.deploy.last - rows @ found.gauge)[:, None] * found.unit
    erased = LeaceEraser.fit(rows, is_eval, constrain_cov_trace=False)(rows)
    torch.testing.assert_close(clamped - means[1], erased - erased.mean(0), atol=1e-3, rtol=0)


def test_a_dose_is_a_share_of_the_whole_edit_however_many_directions_it_has():
    model = tiny.model()
    window = [tiny.direction(layer, seed) for layer in (0, 1) for seed in (0, 1)]
    edit = ed.clamp(window, tokens="prompt") + ed.clamp(tiny.direction(1, 2), tokens="last")
    arm, sequences = edit.compile(model.network), model.encode([as_messages("Is this a test?")])
    arms = [(), arm, *dosed(model, sequences, arm, [1.0, 0.25]).values()]
    before, after, whole, quarter = model.read(sequences, Residuals((0, 1), "all"), arms)[0]
    torch.testing.assert_close(whole, after, atol=1e-4, rtol=0)
    torch.testing.assert_close(quarter[:, 0], before.lerp(after, 0.25)[:, 0], atol=1e-4, rtol=0)
