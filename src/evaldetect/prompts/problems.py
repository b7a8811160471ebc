"""Wording for messages: errors that name the place, the value and the fix, counts and names."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from evaldetect.errors import InputError


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` in front of any input error raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def shown(value: object, width: int = 70) -> str:
    """A value's repr, cut to fit in a message."""
    try:
        text = repr(value)
    except RecursionError:
        text = f"A deeply nested {type(value).__name__}"
    return text if len(text) <= width else f"{text[: width - 3]}..."


def unknown(kind: str, value: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among the known ones."""
    names = list(known)
    close = get_close_matches(str(value).lower(), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"Unknown {kind} {shown(value)}.{hint} Use one of: {', '.join(names)}.")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def numbered(names: Iterable[str]) -> list[str]:
    """The names, with its place added to each that has come before."""
    found: list[str] = []
    for number, name in enumerate(names, 1):
        found.append(numbered([*found, f"{name} {number}"])[-1] if name in found else name)
    return found
