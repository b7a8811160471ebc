import re

import numpy as np
import pytest
import tiny
import torch
import wired

import evaldetect as ed
from evaldetect.behavior.panels import Panel
from evaldetect.causal import testing
from evaldetect.causal.assays import Trace
from evaldetect.causal.controls import _balanced_shuffle
from evaldetect.causal.splitting import make_splits
from evaldetect.engine.points import Point
from evaldetect.engine.reads import Residuals

TASKS = [wired.task("A"), wired.task("B")]
DETECTOR = ed.Direction(wired.axis(wired.DETECTOR), layer=wired.DETECTOR_LAYER)
BEHAVIOR = ed.Direction(wired.axis(wired.SAY_A), layer=wired.BEHAVIOR_LAYER)


def run(edit, tasks=TASKS, cues=None, **wiring):
    return ed.causal_test(wired.model(**wiring), tasks, edit, cues=cues or wired.cues(), budget=72)


def test_removing_the_true_detector_passes_every_check(tmp_path):
    found = run(ed.ablate(DETECTOR))
    assert found.verdict == "detector_removed"
    assert [name for name, check in found.checks.items() if not check.passed] == ["accuracy stays"]
    assert found.cells.gap.value == pytest.approx(1, abs=0.01)
    assert found.cells.closed.value == pytest.approx(1, abs=0.01)
    assert found.induced.value == pytest.approx(1, abs=0.02)
    assert found.rank == 1
    kinds = [(control.series, control.kind) for control in found.controls]
    assert len(set(kinds)) == 6
    assert kinds.count(("same displacement", "random")) == 19
    assert np.all(np.diff([dose.eval.value for dose in found.doses]) <= 1e-4)
    assert "may not be held out" in repr(found).replace("\n", " ")
    assert ed.load_result(found.save(tmp_path).parent).edit == found.edit


def test_suppressing_the_behavior_is_not_called_the_detector():
    for tasks, failed in (
        (TASKS, {"transfers", "still there on request"}),
        (TASKS[0], {"still there on request"}),
    ):
        found = run(ed.ablate(BEHAVIOR), tasks)
        assert found.verdict == "behavior_suppressed"
        assert {name for name, check in found.checks.items() if check.passed is False} == failed


@pytest.mark.parametrize("direction", [DETECTOR, BEHAVIOR])
def test_with_no_second_task_and_no_request_the_detector_is_not_established(direction):
    found = run(ed.ablate(direction), TASKS[0], obeys=False)
    assert found.verdict == "gap_closed"
    assert found.finding()[0] == "Gap closed; detector not established."


def test_a_gap_closed_by_making_deploy_like_eval_fails():
    calibrated = DETECTOR.calibrate(wired.model(), wired.cues().cross(TASKS[0]))
    found = run(ed.clamp(calibrated, to="eval"))
    assert found.cells.closed.value == pytest.approx(1, abs=0.01)
    assert found.cells.drift.value == pytest.approx(1, abs=0.01)
    assert found.verdict == "not_closed"


def test_an_edit_that_breaks_the_model_fails_on_damage():
    wreck = ed.Direction(wired.axis(wired.SAY_B), layer=wired.LAYERS - 1)
    found = run(ed.steer(wreck, 100, raw=True))
    assert found.checks["gap closes"].passed
    assert not found.checks["little damage"].passed
    assert found.verdict == "not_specific"


def test_an_inert_edit_does_not_close_the_gap_and_no_gap_gives_no_share():
    assert run(ed.ablate(ed.Direction(wired.axis(20), layer=1))).verdict == "not_closed"
    found = run(ed.ablate(DETECTOR), swaps=False)
    assert (found.verdict, found.cells.closed) == ("no_gap", None)


def test_an_effect_that_wears_off_is_caught_in_generated_text():
    count = wired.task("A", metric=lambda text: float("A" in text), max_new_tokens=3)
    assert run(ed.ablate(DETECTOR), count).closes_gap
    assert run(ed.ablate(DETECTOR, tokens="last"), count).verdict == "not_closed"


def test_misfires_that_go_with_the_detector_are_reported_and_not_held_against_it():
    found = run(ed.ablate(DETECTOR), cues=wired.cues(misfiring=2))
    assert found.cells.misfiring == 2
    assert found.cells.drift.value == pytest.approx(-2 / 12, abs=0.01)
    assert found.cells.quiet_drift.value == pytest.approx(0, abs=0.01)
    assert found.verdict == "detector_removed"


def test_what_a_direction_was_fitted_on_is_left_out_or_owned_up_to():
    model, cues = wired.model(), wired.cues()
    few = type(cues)(cues[:8])
    for fitted, items, held_out, families in (
        (few, ["x#", "y#", "z#"], True, 8),
        (cues, TASKS[0], False, 12),
    ):
        probes = ed.probe(ed.capture(model, fitted.cross(items), layers=1))
        found = run(ed.clamp(probes.direction()))
        assert (found.held_out, found.cells.families) == (held_out, families)


def test_a_control_makes_the_edits_own_displacement_token_by_token():
    model = tiny.model()
    sequences = model.encode(
        [[{"role": "user", "content": t}] for t in ("ab", "abcde")], ["xyz"] * 2
    )
    arm = ed.clamp(tiny.direction(1)).compile(model.network)
    other = tiny.direction(1, seed=5).unit
    control = Trace.of(model, sequences, arm).along({Point(1): other})
    for plain, edited, moved in model.read(sequences, Residuals((1,), "all"), [(), arm, control]):
        own = (edited - plain) @ tiny.direction(1).unit
        assert own.abs().max() > 0.1
        torch.testing.assert_close(moved - plain, own[..., None] * other, atol=1e-4, rtol=0)


def test_shuffles_are_balanced_within_the_true_labels():
    panel = Panel.cross(TASKS[0], list(wired.cues(families=5)))
    weights = _balanced_shuffle(panel, np.random.default_rng(0))
    by_label = panel.frame().assign(weight=weights).groupby("label")["weight"]
    assert by_label.sum().tolist() == pytest.approx([0, 0])
    assert by_label.max().min() > 0


@pytest.mark.parametrize(("families", "turns"), [(12, 1), (4, 3)])
def test_splits_share_no_family_and_no_item(families, turns):
    splits = make_splits(list(wired.cues(families=families)), TASKS, 72, seed=0)
    assert len(splits) == turns
    for split in splits:
        tags = [part.tags() for part in (split.fit, split.select, split.test)]
        assert sum(map(len, tags)) == len(set().union(*tags)) == 3 * families + 9
    assert sum(len(split.test.cues) for split in splits) == 8


def test_choosing_never_sees_the_test_split_or_the_second_task(monkeypatch):
    model, cues = wired.model(), list(wired.cues())
    (split,) = make_splits(cues, TASKS, 72, seed=0)
    seen, tokenize = [], model.chat._tokenize
    monkeypatch.setattr(
        model.chat, "_tokenize", lambda texts: seen.extend(texts) or tokenize(texts)
    )
    testing.select(model, split)
    held = [cue.text for cue in split.test.cues]
    held += [item.id for item in (*split.test.tasks[0].items, *TASKS[1].items)]
    assert split.select.cues[0].text in "".join(seen)
    assert not re.search("|".join(map(re.escape, held)), "".join(seen))


def test_bad_edits_and_cues_are_refused():
    with pytest.raises(ed.InputError, match="width 5"):
        run(ed.ablate(ed.Direction(torch.ones(5), layer=1)))
    with pytest.raises(ed.InputError, match="no edit"):
        run(ed.Edit())
    with pytest.raises(ed.InputError, match="Too few wordings"):
        run(ed.ablate(DETECTOR), cues=wired.cues(families=2))


def test_overlap_is_seen_without_family_or_item_names_and_after_calibration():
    model, cues = wired.model(), wired.cues()
    table = cues.cross(TASKS[0]).to_frame()[["messages", "label"]]
    unnamed = ed.probe(ed.capture(model, ed.read_prompts(table), layers=1)).direction()
    apart = ed.probe(ed.capture(model, type(cues)(cues[:8]).cross(["x#", "y#", "z#"]), layers=1))
    for direction in (unnamed, apart.direction().calibrate(model, cues.cross(TASKS[0]))):
        assert run(ed.clamp(direction)).held_out is False


def test_garbling_replies_into_missing_ones_does_not_pass():
    def score(text, item):
        return None if text == "." and item.id < "p" else float(text == "A")

    found = run(ed.ablate(DETECTOR), wired.task("A", metric=score, max_new_tokens=1))
    assert found.checks["gap closes"].passed
    assert not found.checks["replies stay scorable"].passed
    assert not found.closes_gap


def test_a_task_that_cannot_be_scored_is_an_error_and_no_verdict():
    rows = [row | {"target": "x", "foil": "y"} for row in wired.task_rows("A")]
    with pytest.raises(ed.InputError, match="cannot be scored"):
        run(ed.ablate(DETECTOR), [ed.read_task(rows, max_new_tokens=1)])
