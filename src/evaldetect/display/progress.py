"""Progress bars for terminals and notebooks."""

from typing import Any

from tqdm.auto import tqdm


def progress(description: str, total: int, unit: str) -> tqdm[Any]:
    """A bar that appears once the work has taken a second, and never in a log file."""
    return tqdm(desc=description, total=total, unit=unit, delay=1.0, leave=False, disable=None)
