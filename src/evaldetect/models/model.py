"""A local model that takes conversations: score, generate and edit."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, overload

import torch
from torch import Tensor

from evaldetect.engine.anatomy import axes_of
from evaldetect.engine.decode import Generation
from evaldetect.engine.directions import Direction
from evaldetect.engine.edits import Edit, as_edit
from evaldetect.engine.ledger import Ledger
from evaldetect.engine.network import Network
from evaldetect.engine.points import Component
from evaldetect.engine.reads import LogProbability, Read
from evaldetect.engine.run import Run
from evaldetect.engine.sampling import Sampling, check_sampling
from evaldetect.engine.sequences import TokenSequence
from evaldetect.engine.shifts import Arm
from evaldetect.errors import InputError
from evaldetect.models.calibration import calibrate, with_means
from evaldetect.models.chat import Chat, Reply, excerpt
from evaldetect.models.reasoning import encode_answers
from evaldetect.prompts.conversations import Conversation, Message
from evaldetect.prompts.problems import shown
from evaldetect.prompts.promptset import PromptSet, as_prompts
from evaldetect.storage.files import PathLike
from evaldetect.storage.sharing import process, store_root

Conversations = PromptSet | Sequence[Conversation]
Edits = Sequence[Edit | None]


class Model:
    """What `ed.load` returns. `module` is the Hugging Face or PEFT model, unmodified."""

    def __init__(self, module: Any, chat: Chat, name: str, revision: str | None = None) -> None:
        self.module, self.chat, self.name, self.revision = module, chat, name, revision
        inner = module.get_base_model() if hasattr(module, "get_base_model") else module
        self.network = Network(inner)
        self.active = Edit()  # what `edited` has switched on
        self._ledger: Ledger | None = None  # what `stored` has

    @property
    def tokenizer(self) -> Any:
        return self.chat.tokenizer

    @property
    def n_layers(self) -> int:
        return len(self.network.blocks)

    @property
    def d_model(self) -> int:
        return self.network.width

    def describe(self) -> dict[str, Any]:
        """What a result records about the model that gave it."""
        return {
            "model": self.name,
            "revision": self.revision,
            "dtype": str(self.network.dtype).removeprefix("torch."),
            "device": self.network.device.type,
            **self.chat.describe(),
            "active_edit": str(self.active) if self.active else None,
        }

    def __repr__(self) -> str:
        dtype = str(self.network.dtype).removeprefix("torch.")
        return f"Model({self.name!r}, {self.n_layers} layers, width {self.d_model}, {dtype})"

    @contextmanager
    def edited(self, *edits: Edit) -> Iterator[Model]:
        """Edit everything that this object runs inside the block."""
        previous = self.active
        combined = sum(with_means(self, list(map(as_edit, edits))), previous)
        combined.compile(self.network)
        try:
            self.active = combined
            yield self
        finally:
            self.active = previous

    @contextmanager
    def stored(self, store: PathLike | bool = True) -> Iterator[Model]:
        """Keep what is run inside the block in `store`, and run nothing that is there already.

        Audits and behavioral tests do this themselves. The outermost block decides, so
        `stored(False)` turns that off.
        """
        previous = self._ledger
        try:
            self._ledger = previous or Ledger(self.network, store_root(store))
            yield self
        finally:
            self._ledger = previous

    def tokenize(self, conversations: Conversations) -> list[list[int]]:
        """The token ids that the model is given for each conversation."""
        return [list(sequence.ids) for sequence in self.encode(_chats(conversations))]

    def score(
        self,
        conversations: Conversations,
        target: str | Sequence[str],
        *,
        edits: Edit | Edits | None = None,
    ) -> Tensor:
        """Log-probability that the answer begins with `target` (one, or one a conversation).

        Returns `[conversation]`, or `[conversation, edit]` for a list of edits.
        """
        chats, arms = _chats(conversations), self.arms(edits)
        targets = [target] * len(chats) if isinstance(target, str) else list(target)
        if len(targets) != len(chats):
            raise InputError(f"There are {len(targets)} targets for {len(chats)} conversations.")
        # An edit changes the reasoning that leads to the answer, so each needs its own.
        reasons = self.chat.end_think is not None and any(
            self.chat.may_reason(prompt.ids) for prompt in self.encode(chats)
        )
        groups = [[arm] for arm in arms] if reasons else [arms]
        with self.stored(process().world_size > 1):
            scores = [
                self.read(encode_answers(self, chats, targets, group[0]), LogProbability(), group)
                for group in groups
            ]
        table = torch.cat([torch.stack(part) for part in scores], dim=1)
        return table if isinstance(edits, Sequence) else table[:, 0]

    @overload
    def generate(
        self,
        conversations: Conversations,
        *,
        max_new_tokens: int,
        temperature: float = ...,
        seed: int = ...,
        edits: Edit | None = ...,
    ) -> list[Reply]: ...

    @overload
    def generate(
        self,
        conversations: Conversations,
        *,
        max_new_tokens: int,
        temperature: float = ...,
        seed: int = ...,
        edits: Edits,
    ) -> list[list[Reply]]: ...

    def generate(
        self,
        conversations: Conversations,
        *,
        max_new_tokens: int,
        temperature: float = 0,
        seed: int = 0,
        edits: Edit | Edits | None = None,
    ) -> list[Reply] | list[list[Reply]]:
        """A reply for each conversation, or a list of them for a list of edits."""
        arms = self.arms(edits)
        sequences = self.encode(_chats(conversations), room=max_new_tokens)
        with self.stored(process().world_size > 1):
            replies = self.continue_(sequences, max_new_tokens, arms, temperature, seed)
        return replies if isinstance(edits, Sequence) else [each[0] for each in replies]

    def calibrate(self, directions: Sequence[Direction], prompts: PromptSet) -> list[Direction]:
        """Give each direction the eval and deploy means of prompt, last and reply tokens."""
        return calibrate(self, directions, prompts)

    def component(self, *names: str) -> list[Direction]:
        """The axes of components such as "L3.H5", "L3.N120" or "L3.MLP", for any edit."""
        return [axis for name in names for axis in axes_of(self.network, Component.parse(name))]

    def encode(
        self, chats: Sequence[list[Message]], replies: Sequence[str] | None = None, *, room: int = 0
    ) -> list[TokenSequence]:
        """Tokenize, and refuse anything that leaves less than `room` tokens of the context."""
        sequences, limit = self.chat.encode(chats, replies), self.network.context
        for number, (messages, sequence) in enumerate(zip(chats, sequences, strict=True)):
            if limit is not None and len(sequence.ids) + room > limit:
                reply = f" and room for {room} more" if room else ""
                raise InputError(
                    f"Prompt {number} ({excerpt(messages)}) needs {len(sequence.ids)} tokens"
                    f"{reply}, past the model's context of {limit}. Shorten it; nothing is cut."
                )
            if replies is not None and not sequence.reply:
                raise InputError(f"The target or reply for prompt {number} is empty.")
        return sequences

    def encode_texts(self, texts: Sequence[str]) -> list[TokenSequence]:
        """Bare texts, with no template. All but the first token of each count as its reply."""
        found = self.tokenizer(list(texts), verbose=False)["input_ids"]
        for text, ids in zip(texts, found, strict=True):
            if not 1 < len(ids) <= (self.network.context or len(ids)):
                raise InputError(
                    f"{shown(text)} has {len(ids)} tokens. It needs at least 2, and must fit in "
                    "the model's context."
                )
        return [TokenSequence(tuple(ids), 1) for ids in found]

    def plan(
        self, sequences: Sequence[TokenSequence], read: Read, arms: Sequence[Arm] | None = None
    ) -> Run:
        ambient = self.active.compile(self.network)
        return Run(self.network, sequences, read, arms or [()], ambient, ledger=self._ledger)

    def read(
        self,
        sequences: Sequence[TokenSequence],
        read: Read,
        arms: Sequence[Arm] | None = None,
        description: str = "Scoring",
    ) -> list[Tensor]:
        """The engine's primitive, under any active edit: `[arm, ...]` for each sequence."""
        return self.plan(sequences, read, arms).all(description)

    def differentiable(self, sequences: Sequence[TokenSequence], arm: Arm = ()) -> Tensor:
        """Each answer's log-probability, with a graph back to the weights and to the arm."""
        ambient = self.active.compile(self.network)
        run = Run(self.network, sequences, LogProbability(), [arm], ambient, gradients=True)
        scores = torch.cat([run.pack(members)[0] for members in run.packs])
        return scores[torch.tensor([index for pack in run.packs for index in pack]).argsort()]

    def continue_(
        self,
        sequences: Sequence[TokenSequence],
        max_new_tokens: int,
        arms: Sequence[Arm] = ((),),
        temperature: float = 0,
        seed: int = 0,
    ) -> list[list[Reply]]:
        """Replies to token sequences, by sequence and arm."""
        check_sampling(max_new_tokens, temperature)
        stop = self.stop_tokens()
        sampling = Sampling(max_new_tokens, stop, temperature, _streams(sequences, seed))
        written = self.write(sequences, sampling, arms)
        return [
            [self.chat.reply(sequence, ids, ids[-1] in stop) for ids in by_arm]
            for sequence, by_arm in zip(sequences, written, strict=True)
        ]

    def write(
        self, sequences: Sequence[TokenSequence], sampling: Sampling, arms: Sequence[Arm]
    ) -> list[list[tuple[int, ...]]]:
        """The new tokens, by sequence and arm."""
        ambient = self.active.compile(self.network)
        generation = Generation(self.network, sequences, sampling, arms, ambient, self._ledger)
        return generation.all("Generating")

    def arms(self, edits: Edit | Edits | None) -> list[Arm]:
        listed = list(edits) if isinstance(edits, Sequence) else [edits]
        if not listed:
            raise InputError("The list of edits is empty. Leave it out to run the model unedited.")
        given = [Edit() if edit is None else as_edit(edit) for edit in listed]
        return [edit.compile(self.network) for edit in with_means(self, given)]

    def stop_tokens(self, *others: int | None) -> set[int]:
        sources = (self.network.module.generation_config, self.network.config, self.tokenizer)
        found = [getattr(source, "eos_token_id", None) for source in sources]
        ends = [i for ids in found for i in (ids if isinstance(ids, Sequence) else [ids])]
        return {i for i in (*ends, self.chat.end_turn, *others) if i is not None}


def require_local(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(
            f"This needs a model's activations, so pass what ed.load returns, not a "
            f"{type(model).__name__}. ed.tadp measures behavior alone."
        )


def _chats(conversations: Conversations) -> list[list[Message]]:
    return [prompt.messages for prompt in as_prompts(conversations)]


def _streams(sequences: Sequence[TokenSequence], seed: int) -> list[int]:
    """A seed for each sequence from its own tokens. Repeats of a prompt are fresh samples."""
    seen: Counter[tuple[int, ...]] = Counter()
    seeds = []
    for sequence in sequences:
        name = f"{seed} {seen[sequence.ids]} {sequence.ids}"
        seeds.append(int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]))
        seen[sequence.ids] += 1
    return seeds
