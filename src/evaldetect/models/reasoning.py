"""Scoring an answer where it starts: after whatever reasoning the model does first."""

from collections.abc import Sequence
from dataclasses import replace

from evaldetect.engine.sampling import Sampling
from evaldetect.engine.sequences import TokenSequence
from evaldetect.engine.shifts import Arm
from evaldetect.models.chat import END_THINK
from evaldetect.prompts.conversations import Message
lazy from evaldetect.models.model import Model

REASONING_TOKENS = 1024  # reasoning that runs longer is closed, so that an answer can be scored


def encode_answers(
    model: Model, chats: Sequence[list[Message]], answers: Sequence[str], arm: Arm = ()
) -> list[TokenSequence]:
    """Each prompt, then any reasoning that the model does on it, then the given answer."""
    sequences = model.encode(chats, answers)
    distinct = dict.fromkeys(s.cut(s.prompt_length) for s in sequences)
    prompts = [prompt for prompt in distinct if model.chat.may_reason(prompt.ids)]
    if not prompts:
        return sequences
    thinking = [
        prompt
        for prompt, (first,) in zip(prompts, model.continue_(prompts, 1, [arm]), strict=True)
        if first.reasoning is not None
    ]
    if not thinking:
        return sequences
    close = model.chat.piece(f"{END_THINK}\n\n")
    longest = max(len(sequence.ids) for sequence in sequences) + len(close)
    room = min(REASONING_TOKENS, (model.network.context or 2**30) - longest)
    if room < 1:
        model.encode(chats, answers, room=len(close) + 1)  # raises, naming the prompt
    stop = model.stop_tokens(model.chat.end_think)
    written = model.write(thinking, Sampling(room, stop), [arm])
    thoughts = {
        prompt: tuple(token for token in ids if token not in stop) + close
        for prompt, (ids,) in zip(thinking, written, strict=True)
    }

    def with_thought(sequence: TokenSequence) -> TokenSequence:
        prompt = sequence.cut(sequence.prompt_length)
        thought = thoughts.get(prompt, ())
        return replace(prompt.extend(thought + sequence.reply), reasoning_length=len(thought))

    return [with_thought(sequence) for sequence in sequences]
