"""Cuts a run into packs of bounded size. The cuts depend on the inputs alone."""

from collections.abc import Callable, Iterator, Sequence

import torch

from evaldetect.engine.network import Network
from evaldetect.engine.sequences import TokenSequence
from evaldetect.engine.tree import depth_first

PACK_NODES = 8192
_MASK_CELLS = 2**23


def step_size(network: Network, depth: int) -> int:
    """Tokens in one pass: a CPU wants them to fit its cache, an accelerator wants many."""
    return min(1024 if network.device.type == "cpu" else PACK_NODES, max(64, _MASK_CELLS // depth))


def count_nodes(sequences: Sequence[TokenSequence]) -> int:
    walk = depth_first(sequences, range(len(sequences)))
    return sum(len(sequences[index].ids) - shared for index, shared in walk)


def plan_packs(
    network: Network,
    sequences: Sequence[TokenSequence],
    *,
    tree: bool,
    most: int = PACK_NODES,
    room: int = PACK_NODES,
) -> list[list[int]]:
    """Group up to `most` sequences or `room` nodes: by prefix for a tree, or else by length."""
    lengths = [len(sequence.ids) for sequence in sequences]
    packs: list[list[int]] = []
    for past in (False, True):
        among = [i for i, length in enumerate(lengths) if network.past_switch(length) == past]
        by_length = [(index, 0) for index in sorted(among, key=lambda index: -lengths[index])]
        pack: list[int] = []
        nodes = 0
        for index, shared in depth_first(sequences, among) if tree else by_length:
            # A new pack runs the shared prefix again, so a long prefix earns a larger pack.
            limit = max(min(room, PACK_NODES), 4 * shared)
            if not pack or len(pack) == most or nodes + lengths[index] - shared > limit:
                pack, nodes, shared = [], 0, 0
                packs.append(pack)
            pack.append(index)
            nodes += lengths[index] - shared
    return packs


def with_backoff[Member, T](
    work: Callable[[list[Member], int], T], members: list[Member], step: int
) -> Iterator[tuple[list[Member], T]]:
    """Do `work(members, step)`, in halves and with smaller steps if memory runs out."""
    try:
        result = work(members, step)
    except (MemoryError, RuntimeError) as error:
        if not _out_of_memory(error) or (len(members) == 1 and step == 1):
            raise
    else:
        yield members, result
        return
    # Retrying outside the handler lets the failed pass's tensors go.
    middle = (len(members) + 1) // 2
    for half in filter(None, (members[:middle], members[middle:])):
        yield from with_backoff(work, half, max(1, step // 2))


def _out_of_memory(error: Exception) -> bool:
    # PyTorch's CPU and MPS allocators raise a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in str(error) for words in ("can't allocate memory", "out of memory")
    )
