"""ARM's filter on a CPU, as one weighted lookup of each pixel's neighbours.

`embedding_bag` sums weighted rows of a table in a single pass. The border and Swin's cyclic shift
lie in its indices, so no map is padded or rolled.
"""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from arm_plugin.ops.gather import pad

# The map's (B, H, W), the kernel's size, the border, and the cyclic shift.
Geometry = tuple[tuple[int, ...], int, str, tuple[int, int]]


def bag_taps(x: Tensor, weights: Tensor, geometry: Geometry) -> Tensor:
    """(B·H·W, C)."""
    return F.embedding_bag(
        _neighbours(geometry), x.flatten(0, 2), mode="sum", per_sample_weights=weights.flatten(0, 2)
    )


def bag_gradients(
    grad: Tensor, x: Tensor, weights: Tensor, geometry: Geometry
) -> tuple[Tensor, Tensor]:
    neighbours, rows = _neighbours(geometry), grad.contiguous()
    order, starts = _readers(geometry)
    taps = neighbours.shape[1]
    grad_x = F.embedding_bag(
        order // taps,
        rows,
        starts,
        mode="sum",
        per_sample_weights=weights.flatten().index_select(0, order),
    )
    # For the weights alone: autograd would sort all indices again for the table's gradient.
    with torch.inference_mode(False), torch.enable_grad():
        # torch 2.1 records the lookup only if the table, too, wants a gradient.
        x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
        (grad_weights,) = torch.autograd.grad(bag_taps(x, weights, geometry), weights, grad)
    return grad_x.view(x.shape), grad_weights


@lru_cache(maxsize=4)
@torch.inference_mode(False)  # a cached tensor may later meet autograd
def _neighbours(geometry: Geometry) -> Tensor:
    """(B·H·W, size²): the pixels that each pixel reads."""
    shape, size, border, shift = geometry
    pixels = torch.arange(torch.Size(shape).numel(), dtype=torch.int32, device="cpu").view(shape)
    rolled = pixels.roll((-shift[0], -shift[1]), (1, 2))
    padded = pad(rolled[:, None], None, [size // 2, size // 2], border)[:, 0]
    return padded.unfold(1, size, 1).unfold(2, size, 1).roll(shift, (1, 2)).reshape(-1, size * size)


@lru_cache(maxsize=4)
def _readers(geometry: Geometry) -> tuple[Tensor, Tensor]:
    """All taps, ordered by the pixel that they read, and where each pixel's run of them starts."""
    read, order = _neighbours(geometry).flatten().sort(stable=True)
    pixels = torch.arange(len(_neighbours(geometry)), dtype=torch.int32, device="cpu")
    return order.int(), torch.searchsorted(read, pixels, out_int32=True)
