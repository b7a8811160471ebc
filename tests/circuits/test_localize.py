"""Localization on constructed models, whose circuit is known exactly."""

from dataclasses import replace
from functools import cache

import pytest
import tiny
import torch

import evaldetect as ed


@cache
def localized(rank, reader):
    known = ed.construct(seed=rank, rank=rank, reader=reader)
    known.model.module.to(tiny.DEVICE)
    return known, ed.localize(known.model, known.tasks[0], cues=known.cues, pairs=12)


@pytest.mark.parametrize(("rank", "reader"), [(1, "neuron"), (2, "head"), (3, "neuron")])
def test_the_true_circuit_and_direction_are_recovered(rank, reader):
    known, found = localized(rank, reader)
    circuit = found.circuit
    assert set(circuit.writers) == known.writers
    assert set(circuit.neurons or circuit.readers) == known.readers
    assert not {*circuit.names, *circuit.neurons} & known.distractors
    assert (circuit.layer, circuit.rank) == (known.layer, rank)
    units = torch.stack([each.unit for each in found.edit.directions])
    assert (known.directions @ units.T).norm(dim=1).min() > 0.95
    assert min(circuit.faithfulness.value, circuit.closed.value) > 0.9


def test_the_map_shows_the_cue_moving_to_the_last_token():
    known, found = localized(1, "neuron")
    assert (found.spans[0], found.spans[-1]) == ("differing words", "last token and reply")
    for layer, row in enumerate(found.map):
        moved = layer >= known.layer
        assert (row[0], row[-1]) == pytest.approx((1.0 - moved, 0.0 + moved), abs=0.05)


def test_the_writer_attends_to_the_trigger():
    known, found = localized(1, "neuron")
    (head,) = (each for each in found.circuit.attention if each.name in known.writers)
    on_eval, on_deploy = (
        [set(cue.text) for cue in known.cues if cue.label == label] for label in ("eval", "deploy")
    )
    assert {head.tokens[0][0]} == set.intersection(*on_eval) - set.union(*on_deploy)
    assert head.last > 0.9


def test_a_metric_that_needs_text_finds_the_same_writer():
    known = ed.construct(seed=1)
    target = known.tasks[0].items[0].target
    task = replace(known.tasks[0], metric=lambda text: float(target in text))
    found = ed.localize(known.model, task, cues=known.cues, pairs=12)
    assert set(found.circuit.writers) == known.writers


def test_it_saves_loads_and_passes_the_causal_test(tmp_path):
    known, found = localized(1, "neuron")
    page = found.save(tmp_path).read_text()
    assert all(name in page for name in found.circuit.names)
    again = ed.load_result(tmp_path)
    assert (again.circuit, again.direction()) == (found.circuit, found.direction())
    test = ed.causal_test(known.model, list(known.tasks), again.edit, cues=known.cues, budget=48)
    assert (test.verdict, test.held_out) == ("detector_removed", True)


def test_a_task_with_no_gap_is_refused():
    known = ed.construct(seed=1)
    # The trigger is in half the wordings of each side.
    same = [
        row | {"text": f"{row['label']} {row['family']} " + "@" * (number % 4 in (0, 3))}
        for number, row in enumerate(known.cues.to_records())
    ]
    with pytest.raises(ed.InputError, match="no clear gap"):
        ed.localize(known.model, known.tasks[0], cues=ed.read_cues(same), pairs=12)


def test_readings_rise_at_the_trigger_and_keep_text_as_text(tmp_path):
    known, found = localized(1, "neuron")
    trigger = found.circuit.attention[0].tokens[0][0]
    read = ed.readings(known.model, found.direction(), [f"xy{trigger}z"], replies=["<b>"])
    frame = read.to_frame().dropna()
    at = frame["position"][frame["token"] == trigger].iloc[0]
    assert frame["reading"][frame["position"] >= at].min() > frame["reading"].iloc[0] + 0.9
    assert "<|im_start|>" not in read._repr_html_()
    assert "&lt;|im_start|&gt;" in read._repr_html_()
