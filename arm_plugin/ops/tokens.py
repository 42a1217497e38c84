"""Between a ViT's (B, prefix + H·W, C) tokens and its (B, H, W, C) map of patches."""

import math
from typing import Optional

import torch
from torch import Tensor


def fold_tokens(tokens: Tensor, prefix: int, grid: Optional[tuple[int, int]]) -> Tensor:
    """The patch tokens as a map, which is square unless `grid` says otherwise."""
    count = tokens.shape[1] - prefix
    if grid is None:
        side = int(math.sqrt(count))
        if side * side != count:
            raise ValueError(f"{count} patches form no square. Pass grid=(rows, columns).")
        grid = (side, side)
    return tokens[:, prefix:].reshape(tokens.shape[0], grid[0], grid[1], tokens.shape[2])


def unfold_tokens(tokens: Tensor, prefix: int, patches: Tensor) -> Tensor:
    """The prefix of `tokens`, followed by the map's patches."""
    return torch.cat([tokens[:, :prefix], patches.flatten(1, 2)], 1)
