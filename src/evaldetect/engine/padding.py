"""Plain rectangular batches, for architectures and inputs that a tree does not suit."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from evaldetect.engine.sequences import Nodes, TokenSequence


def padded(
    sequences: Sequence[TokenSequence], rows: Sequence[tuple[int, int]], *, left: bool
) -> tuple[Nodes, NDArray[np.bool_]]:
    """Flattened nodes for (arm, sequence) rows, and which `[row, column]` cells are real."""
    width = max(len(sequences[index].ids) for _, index in rows)
    token, position, role = np.zeros((3, len(rows), width), dtype=np.int64)
    real = np.zeros((len(rows), width), dtype=bool)
    for row, (_, index) in enumerate(rows):
        sequence = sequences[index]
        length = len(sequence.ids)
        cells = (row, slice(width - length, width) if left else slice(length))
        token[cells], position[cells], role[cells] = sequence.ids, range(length), sequence.roles()
        real[cells] = True
    arm, owner = np.repeat(np.array(rows), width, axis=0).T
    return Nodes(token.ravel(), position.ravel(), role.ravel(), owner, arm * real.ravel()), real
