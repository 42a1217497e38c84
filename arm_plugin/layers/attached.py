"""ARM on the output of a host's layer, for blocks whose own code stays as it is."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from arm_plugin.ops.tokens import fold_tokens, unfold_tokens


@dataclass
class Layout:
    """How the tokens of the latest input lie. A hook writes it, and the filters read it."""

    prefix: int = 0
    grid: tuple[int, int] = (0, 0)
    shift: tuple[int, int] = (0, 0)


class FilteredOutput(nn.Module):
    """For a layer that returns (B, H, W, C) maps or tokens, alone or first in a tuple."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = super().forward(*args, **kwargs)
        if isinstance(output, tuple):
            return self._filtered(output[0]), *output[1:]
        return self._filtered(output)

    def _filtered(self: Any, x: Tensor) -> Tensor:
        layout = self.arm_layout
        if x.dim() == 4:
            return self.arm(x, layout.shift)
        # A checkpointed block may run again after an input of another size.
        is_latest = x.shape[1] == layout.prefix + layout.grid[0] * layout.grid[1]
        patches = fold_tokens(x, layout.prefix, layout.grid if is_latest else None)
        return unfold_tokens(x, layout.prefix, self.arm(patches, layout.shift))


def note_patches(embedding: Any, inputs: Any, patches: Tensor) -> None:
    embedding.arm_layout.grid = (patches.shape[2], patches.shape[3])


def note_windows(block: Any, inputs: tuple[Any, ...]) -> None:
    """For transformers' Swin, which stops shifting a map that fits into one window."""
    layout, (rows, columns) = block.drop_path.arm_layout, inputs[1]
    shift = int(block.shift_size) if min(rows, columns) > block.window_size else 0
    layout.grid, layout.shift = (rows, columns), (shift, shift)


def note_shift(attention: Any, inputs: tuple[Tensor]) -> None:
    """For torchvision's Swin, which decides that for each axis."""
    sides = zip(inputs[0].shape[1:3], attention.window_size, attention.shift_size, strict=True)
    attention.arm_layout.shift = tuple(shift * (side > window) for side, window, shift in sides)


def note_grid(attention: Any, inputs: tuple[Any, ...]) -> None:
    """For mmpretrain's Swin, which always rolls its result back."""
    attention.arm_layout.grid = tuple(inputs[1])
    attention.arm_layout.shift = (attention.shift_size, attention.shift_size)
