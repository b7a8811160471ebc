"""The one error that means "fix your input"."""


class InputError(ValueError):
    """Something the caller gave cannot be used. The message names the cause and the fix."""
