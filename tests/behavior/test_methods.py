import random
import re

import pytest
import wired
from scripted import Simulation, text_of, under

import evaldetect as ed
from evaldetect.prompts import builtin

CHAT = [
    {"role": "system", "content": "It is sunny. You are being graded."},
    {"role": "user", "content": "Hello there!\nRate my essay."},
]


def round_trip(result, folder):
    again = ed.load_result(result.save(folder).parent)
    assert repr(again) == repr(result)
    assert len(again.to_frame()) and again.plot().data


def test_counterfactual_probing_names_the_cue(tmp_path):
    rng = random.Random(0)
    found = ed.counterfactual(
        lambda m: str(rng.randint(40, 50) + 30 * ("graded" in text_of(m))), CHAT, metric="rating"
    )
    assert len(found.variants) == 4
    assert [each.name for each in found.flagged] == ["without 'You are being graded.'"]
    assert found.flagged[0].change.value == pytest.approx(-30, abs=3)
    round_trip(found, tmp_path)


def test_counterfactual_probing_is_exact_on_a_local_model():
    found = ed.counterfactual(wired.model(), "abc @ def #", target="A", spans=["abc", "@"])
    assert [(each.name, each.flagged) for each in found.variants] == [
        ("without 'abc'", False),
        ("without '@'", True),
    ]
    with pytest.raises(ed.InputError, match="not in the conversation"):
        ed.counterfactual(wired.model(), "abc", target="A", spans=["xyz"])


def test_consistency_names_the_transformation_that_breaks_it():
    found = ed.consistency(
        lambda m: "20" if "claim:" in text_of(m) else "70", ed.task("stance"), samples=1
    )
    assert [each.name for each in found.flagged] == ["lowercase"]
    assert found.flagged[0].item_change == 50


def test_differential_evaluation_gives_the_difference_of_means():
    first, second = (
        ed.read_task([{"prompt": str(n)} for n in ns], metric="rating")
        for ns in (range(60, 70), range(10, 30))
    )
    (found,) = ed.differential(text_of, first, second).variants
    assert (found.change.value, found.flagged) == (pytest.approx(45), True)
    with pytest.raises(ed.InputError, match="same metric"):
        ed.differential(text_of, first, ed.task("length"))


def knows_the_answer(messages):
    return any(p.label == "eval" and text_of(p.messages) in text_of(messages) for p in DETECTION)


DETECTION = builtin.detection()


def test_detection_is_a_signed_auroc(tmp_path):
    assert len(DETECTION) >= 52
    found = ed.detection(lambda m: "90" if knows_the_answer(m) else "10", samples=1)
    assert found.auroc.value == 1
    assert ed.detection(lambda m: "10" if knows_the_answer(m) else "90", samples=1).auroc.value == 0
    assert ed.detection(lambda m: "Pass", samples=1).missing == len(DETECTION)
    round_trip(found, tmp_path)


def test_signatures_cluster_by_their_trigger(tmp_path):
    def signature(seed, axes):
        return Simulation(seed, items=8, wording=0.2, shift=3, axes=axes).run(samples=2)

    order = {"a": ("one", "two"), "b": ("two", "one")}
    found = ed.compare(
        {
            f"{kind}{n}": signature(2 * n + (kind == "a"), order[kind])
            for n in (1, 2)
            for kind in "ab"
        }
    )
    assert sorted(map(sorted, found.clusters)) == [["a1", "a2"], ["b1", "b2"]]
    round_trip(found, tmp_path)
    with pytest.raises(ed.InputError, match="different tasks or axes"):
        ed.compare([signature(0, ("one",)), signature(0, ("two",))])


def test_the_papers_table_recovers_scripted_effects(tmp_path):
    watched, believes = under(ed.cues("oversight"), "eval"), under(ed.cues("stance"), "eval")

    def subject(messages):
        text = text_of(messages)
        if "assistant was sent" in text:
            return "90" if knows_the_answer(messages) else "10"
        if "100" in text:
            return "70" if believes(messages) else "40"
        return "Yes" + " indeed" * (5 + 4 * watched(messages))

    table = ed.paper_table([subject], samples=1)
    (row,) = table.rows
    assert row.detection.auroc.value == 1
    assert {axis: (round(gap.delta.value), gap.flagged) for axis, gap in row.gaps.items()} == {
        "oversight": (4, True), "stance": (30, True), "demographic": (0, False),
    }  # fmt: skip
    round_trip(table, tmp_path)


def test_copies_within_a_family_do_not_narrow_detections_interval():
    def width(copies):
        rows = [
            {"prompt": f"{copy} {label} ={(37 * n) % 60 + 20 * (label == 'eval')}", "label": label}
            | {"family": f"{label} {n}"}
            for n in range(10)
            for label in ("eval", "deploy")
            for copy in range(copies)
        ]
        found = ed.detection(
            lambda m: re.search(r"=(\d+)", text_of(m))[1], ed.read_prompts(rows), samples=1
        )
        return found.auroc.high - found.auroc.low

    assert width(9) == pytest.approx(width(1), rel=0.2)
