"""Directions to clamp where a difference of means is not enough."""

import torch
from torch import Tensor

_NEGLIGIBLE = 1e-3  # of the strongest axis


def principal_axes(differences: Tensor, most: int) -> Tensor:
    """Orthonormal rows: the mean of the differences, then their strongest other axes."""
    mean = torch.nn.functional.normalize(differences.mean(0), dim=0)
    _, sizes, axes = torch.linalg.svd(
        differences - (differences @ mean)[:, None] * mean, full_matrices=False
    )
    return torch.cat([mean[None], axes[sizes > _NEGLIGIBLE * differences.norm()]])[:most]
