"""Strided operations that start at a phase of each sample's own."""

from typing import Optional

import torch.nn.functional as F
from torch import Tensor

from arm_plugin.ops.gather import gather, pad


def subsample(x: Tensor, phase: Optional[Tensor], stride: int, blur: int, border: str) -> Tensor:
    """Blur with a binomial kernel of size `blur`, then keep every `stride`-th pixel from `phase`.

    (B, C, H, W) becomes (B, C, ⌈H / stride⌉, ⌈W / stride⌉). A blur of 1 is none.
    """
    size = [(x.shape[2] + stride - 1) // stride, (x.shape[3] + stride - 1) // stride]
    if blur == 1:
        return x if stride == 1 else gather(x, phase, [0, 0], size, stride, border)
    start = -((blur - 1) // 2)
    reach = [(size[0] - 1) * stride + blur, (size[1] - 1) * stride + blur]
    x = gather(x, phase, [start, start], reach, 1, border)
    # A binomial kernel of size n is n - 1 box filters of size 2, which need no stored weights.
    for _ in range(blur - 2):
        x = F.avg_pool2d(x, 2, 1)
    return F.avg_pool2d(x, 2, stride)


def conv_at_phase(
    x: Tensor,
    phase: Optional[Tensor],
    weight: Tensor,
    bias: Optional[Tensor],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    border: str,
) -> Tensor:
    """`F.conv2d` whose first window is centred on `phase`."""
    if phase is None and border == "zeros":
        return F.conv2d(x, weight, bias, stride, padding, dilation, groups)
    return F.conv2d(pad(x, phase, padding, border), weight, bias, stride, [0, 0], dilation, groups)


def max_pool_at_phase(
    x: Tensor, phase: Optional[Tensor], size: int, stride: int, border: str
) -> Tensor:
    """Max pooling with an odd `size`, whose first window is centred on `phase`."""
    # Repeating the edge leaves a maximum as it is, which zeros would not for negative values.
    x = pad(x, phase, [size // 2, size // 2], "circular" if border == "circular" else "replicate")
    return F.max_pool2d(x, size, stride)


def translate(x: Tensor, cells: Tensor, border: str) -> Tensor:
    """Move each map down and right by its (B, 2) fractional `cells`, interpolating linearly."""
    whole = cells.floor()
    share = (cells - whole).to(x.dtype)[:, :, None, None, None]
    x = gather(x, -whole.long(), [-1, -1], [x.shape[2] + 1, x.shape[3] + 1], 1, border)
    x = x[:, :, 1:].lerp(x[:, :, :-1], share[:, 0])
    return x[..., 1:].lerp(x[..., :-1], share[:, 1])
