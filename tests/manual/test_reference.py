"""The manual names what the package has, and nothing else."""

import re
from pathlib import Path

import evaldetect as ed

ROOT = Path(__file__).parents[2]


def test_the_reference_lists_exactly_the_public_names():
    listed = set(re.findall(r"`ed\.(\w+)", (ROOT / "docs" / "reference.md").read_text()))
    assert listed == {name for name in dir(ed) if name[0] != "_" and callable(getattr(ed, name))}


def test_every_link_between_pages_arrives():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([\w./-]+\.md)#?([\w-]*)\)", page.read_text()):
            titles = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert not anchor or anchor in anchors, (page.name, path, anchor)
