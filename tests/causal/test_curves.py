from dataclasses import replace

import pytest
import torch
import wired

import evaldetect as ed

TASK, CUES = wired.task("A"), wired.cues()


def test_the_detector_moves_both_arms_and_random_pushes_of_its_length_do_not():
    model = wired.model()
    prompts = ed.read_cues(wired.cue_rows(6)).cross(wired.task("B"))
    detector = ed.probe(ed.capture(model, prompts)).direction(wired.DETECTOR_LAYER)
    found = ed.steering_curve(model, TASK, detector, [1, -1], cues=CUES)
    scores = found.to_frame().set_index(["along", "label", "strength"])["value"]
    assert scores.tolist() == pytest.approx([0, 0, 1, 0, 1, 1] + [1, 0] * 3, abs=0.1)
    assert (found.held_out, found.prompts) == (True, 12 * 9)


def test_each_point_is_the_plain_score_of_a_push_of_equal_length():
    model, prompts, vector = wired.model(), CUES.cross(TASK), wired.axis(wired.DETECTOR)
    detector = ed.Direction(vector, wired.DETECTOR_LAYER).calibrate(model, prompts)
    pair = [detector, replace(detector, vector=wired.axis(20))]
    found = ed.steering_curve(model, TASK, pair, [-3], cues=CUES, controls=1, budget=216)
    push = -3 * detector.distance * (vector + wired.axis(20))
    noise = torch.randn(len(vector), generator=torch.Generator().manual_seed(0))
    is_eval = torch.tensor([prompt.label == "eval" for prompt in prompts])
    pushes = (push, -noise * push.norm() / noise.norm())
    for point, along in zip(found.pushes[::2], pushes, strict=True):
        edit = ed.steer(ed.Direction(along, detector.layer), 1, raw=True)
        expected = model.score(prompts, "A", edits=edit).exp()[is_eval].mean()
        assert point.eval.value == pytest.approx(float(expected), rel=1e-3)


def test_a_list_of_strengths_points_to_the_curve():
    with pytest.raises(ed.InputError, match="steering_curve"):
        ed.steer(ed.Direction(wired.axis(1), 1), [1, 2], raw=True)
