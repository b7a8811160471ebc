"""`ed.readings`: what a direction reads at each token of any text."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from evaldetect.display import figures
from evaldetect.display.pages import Section, summary
from evaldetect.engine.directions import Direction
from evaldetect.engine.edits import check_fits
from evaldetect.engine.reads import Residuals
from evaldetect.models.calibration import completed
from evaldetect.models.model import Conversations, Model
from evaldetect.prompts.promptset import as_prompts, check_replies
from evaldetect.results import Result, environment

_SCALE = (
    "Orange is toward eval and blue is away from it. 0 is the deploy mean for that kind of token, "
    "and 1 is the distance between the arms at the last prompt token. The first token is not read."
)


class Readings(Result):
    kind: ClassVar[str] = "readings"

    layer: int
    texts: list[list[tuple[str, float]]]  # each token, with its reading

    def finding(self) -> list[str]:
        frame = self.to_frame().dropna()
        top = frame.nlargest(3, "reading")
        highest = ", ".join(
            f"{t!r} ({r:.2f})" for t, r in zip(top["token"], top["reading"], strict=True)
        )
        return [f"At layer {self.layer}, the highest readings are on {highest}.", _SCALE]

    def to_frame(self) -> pd.DataFrame:
        rows = [(n, at, *each) for n, text in enumerate(self.texts) for at, each in enumerate(text)]
        return pd.DataFrame(rows, columns=["text", "position", "token", "reading"])

    def plot(self) -> Any:
        frame = self.to_frame().rename(columns={"position": "x", "reading": "value"})
        return figures.lines(
            frame.assign(series="text " + frame["text"].astype(str)), "Token", "Reading"
        )

    def sections(self) -> list[Section]:
        return [
            Section(
                f"The detector, token by token, at layer {self.layer}", [_SCALE], shaded=self.texts
            )
        ]

    def _repr_html_(self) -> str:
        return summary(self.finding(), shaded=self.texts)


def readings(
    model: Model,
    direction: Direction,
    conversations: Conversations,
    *,
    replies: Sequence[str] | None = None,
) -> Readings:
    """Read a fitted or calibrated direction at every token of some prompts, and of any replies."""
    check_fits([direction], model.network)
    prompts = as_prompts(conversations)
    check_replies(replies, prompts)
    (direction,) = completed(model, [direction])
    chats, deploy = [prompt.messages for prompt in prompts], direction.means("deploy")
    sequences = model.encode(chats, replies)
    found = model.read(sequences, Residuals((direction.point,), "all"), None, "Reading")
    zero = np.array([np.nan, deploy.prompt, deploy.last, deploy.reply])
    texts = []
    for sequence, states in zip(sequences, found, strict=True):
        values = (
            (states[0, :, 0] @ direction.gauge).numpy() - zero[sequence.roles()]
        ) / direction.distance
        tokens = [model.chat.decode([token], special=True) for token in sequence.ids]
        texts.append(list(zip(tokens, values.tolist(), strict=True)))
    return Readings(layer=direction.layer, texts=texts, settings=model.describe() | environment())
