"""The columns that a kind of file has, and the check of a header against them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property, lru_cache

from evaldetect.errors import InputError
from evaldetect.prompts.problems import shown, unknown

_ALIASES = {"system prompt": "system", "system_prompt": "system"}
_SET_ASIDE = "(set aside for a mapped column)"


@dataclass(frozen=True)
class Columns:
    required: tuple[tuple[str, ...], ...]
    """A header needs one name from each group."""
    optional: tuple[str, ...] = ()
    alternatives: tuple[Columns, ...] = ()
    """Other layouts of the same kind of file."""
    renamed: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def own(self) -> set[str]:
        return {name for group in self.required for name in group} | set(self.optional)

    @cached_property
    def known(self) -> set[str]:
        return self.own.union(*(each.own for each in self.alternatives))

    def renaming(self, names: Mapping[str, str] | None) -> Columns:
        """The same columns, for a file that has its own `names` for some."""
        if not isinstance(names := names or {}, Mapping):
            raise InputError('columns is a dict from your names to ours, as {"text": "prompt"}.')
        for name in names.values():
            if _plain(name) not in self.known:
                problem = unknown("column", name, sorted(self.known))
                raise InputError(f"Yours go first, and ours second. {problem}")
        return replace(self, renamed={_plain(old): _plain(new) for old, new in names.items()})

    def name(self, cell: object) -> str:
        name = _plain(cell)
        return self.renamed.get(name, _SET_ASIDE if name in self.renamed.values() else name)

    def count(self, header: Iterable[object]) -> int:
        return len(self.known.intersection(map(self.name, header)))

    def fits(self, header: Iterable[object]) -> bool:
        names = set(map(self.name, header))
        return any(not each._lacks(names) for each in (self, *self.alternatives))

    def check(self, names: Iterable[str]) -> set[str]:
        """The columns of the one layout that a header has. Refuses a missing or misspelled one."""
        names = list(names)
        for old, new in self.renamed.items():
            if new not in names:
                raise InputError(f"There is no column {old!r} to read as {new!r}.")
        layouts = (self, *self.alternatives)
        if len(fitting := [each for each in layouts if not each._lacks(set(names))]) > 1:
            kinds = (", ".join(group[0] for group in each.required) for each in fitting)
            raise InputError(f"The columns fit two layouts: {'; and '.join(kinds)}. Keep one.")
        layout = min(layouts, key=lambda each: each._lacks(set(names)) / len(each.required))
        layout._check_own(names)
        return layout.own

    def _lacks(self, names: set[str]) -> int:
        return sum(names.isdisjoint(group) for group in self.required)

    def _check_own(self, names: Iterable[str]) -> None:
        found = [name for name in dict.fromkeys(names) if name]
        others = [name for name in found if name not in self.own]
        for group in self.required:
            if not set(group) & set(found):
                close = get_close_matches(group[0], others, n=1) or get_close_matches(
                    group[-1], others, n=1
                )
                fix = (
                    f"Is {close[0]!r} meant? Rename it."
                    if close
                    else "Add it, or map yours to it with columns= or --column."
                )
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


@lru_cache(maxsize=256, typed=True)
def _plain(cell: object) -> str:
    name = " ".join(str(cell).lower().split())
    return _ALIASES.get(name, name)
