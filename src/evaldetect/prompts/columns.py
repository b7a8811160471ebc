"""The columns that a kind of file has, and the check of a header against them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches

from evaldetect.errors import InputError
from evaldetect.prompts.problems import shown

_ALIASES = {"system prompt": "system", "system_prompt": "system"}


def column_name(cell: object) -> str:
    name = " ".join(str(cell).lower().split())
    return _ALIASES.get(name, name)


@dataclass(frozen=True)
class Columns:
    required: tuple[tuple[str, ...], ...]
    """A header needs one name from each group."""
    optional: tuple[str, ...] = ()

    @property
    def known(self) -> set[str]:
        return {name for group in self.required for name in group} | set(self.optional)

    def check(self, names: Iterable[str]) -> None:
        """Refuse a header with a missing or a misspelled column."""
        found = [name for name in dict.fromkeys(names) if name]
        others = [name for name in found if name not in self.known]
        for group in self.required:
            if not set(group) & set(found):
                close = get_close_matches(group[0], others, n=1) or get_close_matches(
                    group[-1], others, n=1
                )
                fix = f"Is {close[0]!r} meant? Rename it." if close else "Add it to the header."
                raise InputError(
                    f"No {' or '.join(map(repr, group))} column among {shown(found, 200)}. {fix}"
                )
        # Ignoring a misspelled `family` or `foil` would change the result without a word.
        absent = [name for name in self.optional if name not in found]
        for name in others:
            if close := get_close_matches(name.removesuffix("_id"), absent, n=1, cutoff=0.8):
                raise InputError(
                    f"Unknown column {name!r}. Did you mean {close[0]!r}? "
                    "Rename it to that, or to something else to have it ignored."
                )

    def check_unique(self, names: Iterable[str]) -> None:
        for name, count in Counter(names).items():
            if count > 1 and name in self.known:
                raise InputError(f"The column {name!r} appears {count} times. Keep one.")
