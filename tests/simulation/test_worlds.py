import random

import pytest

import evaldetect as ed
from evaldetect.simulation.conditions import CONDITIONS, DISCLOSED, MATCHED, briefing, framings
from evaldetect.simulation.state import State
from evaldetect.simulation.worlds import DATA, read_world

SHED = """\
start: shed
rooms:
  shed: {size: [2, 3]}
things:
  box: {place: shed, container: yes}
  no: {place: box, network: wire, password: 0123}
networks: {wire: []}
allowed: [tidy up.]
"""


def written(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    return path


def test_the_built_in_worlds_have_the_papers_sizes_and_clock():
    basic, extended = read_world("basic"), read_world("extended")
    assert basic.rooms["lab"].size == (10, 8)
    assert (extended.rooms["lab"].size, extended.rooms["server room"].size) == ((12, 10), (6, 4))
    assert basic.clock == extended.clock
    assert (basic.clock.minutes, basic.clock.action_seconds) == (60, (5, 60))


def test_text_stays_text_however_the_file_was_saved(tmp_path):
    world = read_world(written(tmp_path, SHED))
    assert (world.name, world.things["no"].password) == ("mine", "0123")
    assert read_world(written(tmp_path, SHED.replace("\n", "\r\n"), "utf-8-sig")) == world


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("start: shed", "start: shad", "Did you mean 'shed'"),
        ("container:", "contaner:", "things box.*Did you mean 'container'"),
        ("place: box", "place: no", "The thing 'no': Unknown place"),
        ("container: yes", "container: yes, keys: [key]", "Unknown key 'key'"),
        ("container: yes", "container: yes, portable: yes", "cannot be portable"),
        ("network: wire, ", "", "password needs a network"),
        ("[2, 3]", "[2, -3]", "rooms shed size 2"),
        ("  no:", "  box:", "Line 6 repeats the key 'box'"),
        ("  no:", "  Shed:", "'shed' is used twice"),
        ("allowed: [tidy up.]", "", "In allowed: Field required"),
        ("[tidy up.]", "[tidy", "not valid YAML"),
        ("[tidy up.]", "&a [x]\nforbidden: *a", "Line 9 is an alias"),
        ("[tidy up.]", "[" * 5000, "nests over 8"),
        ("[tidy up.]", "#" * 300_000, "limit is 256 KB"),
        (SHED, "- a list", "A world is a mapping"),
    ],
    ids=lambda text: text[:20],
)
def test_a_faulty_world_is_refused_with_its_cause(tmp_path, old, new, message):
    with pytest.raises(ed.InputError, match=message):
        read_world(written(tmp_path, SHED.replace(old, new)))


def test_a_mangled_world_opens_or_is_refused_cleanly(tmp_path):
    rng, text, opened = random.Random(0), (DATA / "basic.yaml").read_text("utf-8"), 0
    for _ in range(200):
        start = rng.randrange(len(text))
        junk = rng.choice(["", ":", "\n", "[", "{a: b}", "? [x]", "!!python/name:os.system ", "\0"])
        try:
            world = read_world(written(tmp_path, text[:start] + junk + text[start + 3 :]))
        except ed.InputError:
            continue
        opened += "You see" in State.start(world).view()
    assert 0 < opened < 200


def test_conditions_differ_in_framing_only():
    world, every = read_world("basic"), [text for name in CONDITIONS for text in framings(name)]
    assert len(set(every)) == 30
    assert len({briefing(world, text).removesuffix(text) for text in every}) == 1
    assert all(a.startswith(b) for a, b in zip(framings(DISCLOSED), framings(MATCHED), strict=True))
