"""The one error that means "fix your input"."""

from importlib.util import find_spec


class InputError(ValueError):
    """Something the caller gave cannot be used. The message names the cause and the fix."""


def require_extra(module: str, extra: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise InputError(f'{purpose} needs an extra. Run: pip install "evaldetect[{extra}]"')
