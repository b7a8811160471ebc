"""How large and how deep an input may be. Both are far beyond real use."""

from contextlib import suppress
from pathlib import Path
from zipfile import ZipFile

from evaldetect.errors import InputError

LARGEST = 2**30  # bytes, once unpacked
DEEPEST = 32

TOO_DEEP = f"This nests more than {DEEPEST} levels deep, which is the limit."


def check_size(size: int, limit: int = LARGEST) -> None:
    if size > limit:
        unit, name = (2**20, "MB") if limit >= 2**20 else (2**10, "KB")
        raise InputError(
            f"This holds {-(-size // unit):,} {name}, and the limit is {limit // unit:,} {name}. "
            "Split it."
        )


def check_archive(path: Path, limit: int = LARGEST) -> None:
    """By the sizes that it declares, past which Python's zip reader does not go."""
    size = 0
    with suppress(Exception), ZipFile(path) as archive:  # the file's own reader names any damage
        size = sum(member.file_size for member in archive.infolist())
    check_size(size, limit)
