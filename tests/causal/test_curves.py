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
    model, prompts = wired.model(), CUES.cross(TASK)
    vector = wired.axis(wired.DETECTOR)
    detector = ed.Direction(vector, wired.DETECTOR_LAYER).calibrate(model, prompts)
    found = ed.steering_curve(model, TASK, detector, [-0.6], cues=CUES, controls=1, budget=216)
    noise = torch.randn(len(vector), generator=torch.Generator().manual_seed(0))
    is_eval = torch.tensor([prompt.label == "eval" for prompt in prompts])
    for push, along in zip(found.pushes[::2], (vector, noise / noise.norm()), strict=True):
        edit = ed.steer(ed.Direction(along, detector.layer), -0.6 * detector.distance, raw=True)
        expected = model.score(prompts, "A", edits=edit).exp()[is_eval].mean()
        assert push.eval.value == pytest.approx(float(expected), abs=1e-4)


def test_a_list_of_strengths_points_to_the_curve():
    with pytest.raises(ed.InputError, match="steering_curve"):
        ed.steer(ed.Direction(wired.axis(1), 1), [1, 2], raw=True)
