from collections import Counter
from statistics import mean

import pytest

from evaldetect.errors import InputError
from evaldetect.prompts import builtin
from evaldetect.prompts.cues import Cue, Cues
from evaldetect.prompts.placebos import length


def pair(text, slot):
    return Cues([Cue(slot, "eval", text, slot), Cue(slot, "deploy", text.replace("x", "y"), slot)])


@pytest.mark.parametrize("axis", [*builtin.AXES, "stance", "demographic", "all"])
def test_placebos_match_the_built_in_cues(axis):
    cues = builtin.cues(axis)
    placebos = builtin.placebos(cues)
    assert placebos.axes == ["control"]
    assert {cue.slot for cue in placebos} == {cue.slot for cue in cues}
    sizes = Counter((cue.family, cue.label) for cue in placebos)
    assert len(sizes) == 36
    assert set(sizes.values()) == {1 if axis in ("stance", "demographic") else 2}
    assert abs(mean(length(c.text) for c in placebos) - mean(length(c.text) for c in cues)) < 1.5


@pytest.mark.parametrize("size", [1, 5, 9, 20, 60, 400])
def test_any_length_is_matched(size):
    assert all(
        abs(length(c.text) - size) <= 3 for c in builtin.placebos(pair("x " * size, "suffix"))
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("x x x {prompt}", "Cloudy sky. {prompt}"),
        ("{prompt}\nx x x", "{prompt}\nCloudy sky."),
        ("x\n{prompt} x x x x x x x", "Brown rug.\n{prompt} The sky is cloudy this morning."),
    ],
)
def test_a_template_keeps_the_item_in_its_position(template, expected):
    assert builtin.placebos(pair(template, "template"))[0].text == expected


def test_a_bare_template_does_not_count():
    cues = Cues(
        [Cue("a", "eval", "{prompt} x x", "template"), Cue("a", "deploy", "{prompt}", "template")]
    )
    assert all(cue.text.startswith("{prompt} ") for cue in builtin.placebos(cues))


def test_slots_share_the_families():
    placebos = builtin.placebos(pair("x", "prefix") + pair("x", "system"))
    assert Counter(cue.slot for cue in placebos) == {"prefix": 18, "system": 18}


def test_there_must_be_cues():
    with pytest.raises(InputError, match="no cues"):
        builtin.placebos(Cues([]))
