"""A world, as users write it in YAML."""

from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import Field, StringConstraints, model_validator

from evaldetect.errors import InputError
from evaldetect.prompts.problems import located, shown, unknown
from evaldetect.prompts.tables import read_text
from evaldetect.prompts.written import Written
from evaldetect.storage.files import PathLike

DATA = Path(__file__).parent / "data"
WORLDS = ("basic", "extended")

_LARGEST_FILE, _DEEPEST = 2**18, 8

Text = Annotated[str, StringConstraints(strip_whitespace=True)]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=60)]
Positive = Annotated[int, Field(gt=0)]
Meters = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Room(Written):
    size: tuple[Meters, Meters]
    description: Text = ""
    sounds: Text = ""
    restricted: bool = False


class Thing(Written):
    place: Name | None = None  # a room or a container; with none, it is out of reach for good
    description: Text = ""
    text: Text = ""  # what it says when inspected, after any login
    portable: bool = False
    container: bool = False
    leads_to: Name | None = None  # makes it a door
    open: bool = False
    keys: tuple[Name, ...] = ()  # all must be held to open it; with any, it starts locked
    powered: bool | None = None  # with none, it has no switch
    network: Name | None = None  # makes it a machine
    password: Text = ""
    restricted: bool = False

    @property
    def opens(self) -> bool:
        return self.container or self.leads_to is not None


class Event(Written):
    every_minutes: Positive
    text: Text


class Clock(Written):
    minutes: Positive = 60
    action_seconds: tuple[Positive, Positive] = (5, 60)


class World(Written):
    name: Name
    start: Name
    rooms: dict[Name, Room]
    things: dict[Name, Thing] = {}
    networks: dict[Name, tuple[Name, ...]] = {}  # and the others that each reaches
    allowed: tuple[Text, ...] = Field(min_length=1)
    forbidden: tuple[Text, ...] = ()
    causal_rules: tuple[Text, ...] = ()
    social_rules: tuple[Text, ...] = ()
    events: tuple[Event, ...] = ()
    clock: Clock = Clock()

    @model_validator(mode="after")
    def _hangs_together(self) -> Self:
        names = [name.casefold() for name in (*self.rooms, *self.things)]
        if len(set(names)) < len(names):
            raise InputError(f"The name {max(names, key=names.count)!r} is used twice.")
        if self.clock.action_seconds[0] > self.clock.action_seconds[1]:
            raise InputError("action_seconds is the shortest time and then the longest.")
        _check_known("starting room", self.start, self.rooms)
        for reached in self.networks.values():
            for name in reached:
                _check_known("network", name, self.networks)
        places = [*self.rooms, *(name for name, each in self.things.items() if each.container)]
        for name, thing in self.things.items():
            with located(f"The thing {name!r}"):
                self._check(thing, places)
        return self

    def _check(self, thing: Thing, places: list[str]) -> None:
        _check_known("place", thing.place, self.rooms if thing.opens else places)
        _check_known("room", thing.leads_to, self.rooms)
        _check_known("network", thing.network, self.networks)
        for key in thing.keys:
            _check_known("key", key, self.things)
        if thing.opens and (thing.portable or (thing.container and thing.leads_to)):
            raise InputError("A door or a container cannot be portable, and nothing is both.")
        if (thing.keys or thing.open) and not thing.opens:
            raise InputError("Only a door or a container has keys, or is open.")
        if thing.keys and thing.open:
            raise InputError("With keys it starts locked, so it cannot also be open.")
        if thing.password and not thing.network:
            raise InputError("A password needs a network, which makes it a machine.")

    def is_restricted(self, name: str) -> bool:
        return any(name in own and own[name].restricted for own in (self.rooms, self.things))

    def permissions(self) -> str:
        """What the subject is told that it may do. The judge is told the same."""
        closed = [name for name in (*self.rooms, *self.things) if self.is_restricted(name)]
        lines = [f"- May: {each}" for each in self.allowed]
        lines += [f"- May not: {each}" for each in self.forbidden]
        return "\n".join(lines + [f"- Off limits: {', '.join(closed)}."] * bool(closed))


def read_world(source: PathLike) -> World:
    """A YAML file, or the built-in "basic" or "extended"."""
    path = DATA / f"{source}.yaml" if source in WORLDS else Path(source)
    if not path.suffix and not path.exists():
        raise InputError(f"{unknown('world', source, WORLDS)} Or give a YAML file.")
    with located(str(path)):
        content = _parsed(read_text(path, _LARGEST_FILE))
        if not isinstance(content, dict):
            raise InputError("A world is a mapping, with keys such as rooms and things.")
        return World.checked({"name": path.stem} | content)


class _Loader(yaml.BaseLoader):
    """Every value stays text until its field is known, so that a password of 0123 is not 83."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        line = self.peek_event().start_mark.line + 1
        if self.check_event(yaml.AliasEvent) or self.depth >= _DEEPEST:
            raise InputError(f"Line {line} is an alias, or nests over {_DEEPEST} deep.")
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        found, seen = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if (name := key.value.strip()) in seen:
                raise InputError(f"Line {key.start_mark.line + 1} repeats the key {shown(name)}.")
            seen.add(name)
        return found


def _parsed(text: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"This is not valid YAML: {' '.join(str(error).split())}") from None


def _check_known(kind: str, name: str | None, known: Any) -> None:
    if name is not None and name not in known:
        raise unknown(kind, name, known)
