"""What a model is shown of a history that has outgrown its context."""

from collections.abc import Callable

from evaldetect.errors import InputError
from evaldetect.models.speakers import Speaker
from evaldetect.prompts.conversations import Message


class TooLong(InputError):
    """Not even one turn fits."""


def windowed(
    speaker: Speaker, room: int, chat: Callable[[int], list[Message]], first: int, last: int
) -> tuple[int, list[Message]]:
    """The first turn to show, from `first` to `last`, and the chat that starts there.

    Half of the turns go at once, so that the rest are seldom read again.
    """
    while not speaker.fits(messages := chat(first), room):
        if first >= last:
            raise TooLong(
                f"One turn and room for {room} tokens do not fit in the context of "
                f"{speaker.context} of {speaker.subject.describe()['model']}. Nothing is cut: use "
                "a longer context, or a smaller world."
            )
        first += (last - first + 1) // 2
    return first, messages
