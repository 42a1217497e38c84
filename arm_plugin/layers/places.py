"""ARM outside a transformer's blocks: at its patch embedding, and before its merges."""

from typing import TYPE_CHECKING, Any

import torch
import torch.fx
import torch.nn.functional as F
from torch import Tensor, nn

from arm_plugin.layers.aps import Sampler
from arm_plugin.layers.arm import ARM
from arm_plugin.ops.gather import roll

torch.fx.wrap("roll")


class FilteredEmbedding(nn.Conv2d):
    """The convolution that cuts patches, and ARM on its result."""

    if TYPE_CHECKING:  # TorchScript cannot read a submodule's annotation
        arm: ARM
        sampler: Sampler
        overlap: int

    def forward(self, x: Tensor) -> Tensor:
        patches = F.conv2d(self._from_phase(x), self.weight, self.bias, self.stride)
        return self.arm(patches.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    def _from_phase(self, x: Tensor) -> Tensor:
        if hasattr(self, "sampler"):  # in an exact model
            phase = self.sampler.input_phase(x)
            if phase is not None:
                x = roll(x, -phase)
        return x


class OverlappingEmbedding(FilteredEmbedding):
    """Cuts patches at a fraction of the stride, so that ARM filters them before they have aliased.

    They are rectified first. Fine detail then survives the filter, as its local strength.
    """

    def forward(self, x: Tensor) -> Tensor:
        x = self._from_phase(x)
        rows, columns = self.stride[0], self.stride[1]
        x = x[:, :, : x.shape[2] // rows * rows, : x.shape[3] // columns * columns]
        step = [rows // self.overlap, columns // self.overlap]
        padded = F.pad(x, [0, columns - step[1], 0, rows - step[0]], self.arm.filter.border)
        padded = padded.contiguous(memory_format=torch.channels_last)
        dense = F.conv2d(padded, self.weight, self.bias, step).permute(0, 2, 3, 1)
        filtered = self.arm.filter(dense.relu_().contiguous())
        patches = F.conv2d(x, self.weight, self.bias, self.stride).permute(0, 2, 3, 1)
        left = filtered.shape[1] // patches.shape[1]  # 1 where the filter has strided itself
        return self.arm.mix(patches, filtered[:, ::left, ::left]).permute(0, 3, 1, 2)


def filter_map(merge: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
    """A hook before a merge that takes (B, H, W, C)."""
    return (merge.arm(inputs[0]),)


def filter_tokens(merge: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The same before one that takes tokens and their grid."""
    tokens, grid = inputs
    return merge.arm(tokens.unflatten(1, tuple(grid))).flatten(1, 2), grid
