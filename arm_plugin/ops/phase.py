"""The choice of one polyphase component per sample.

A circular shift permutes the pixels of each component, so a score must not depend on their
order. Values are therefore computed per pixel, rounded to integers, and only then summed.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CRITERIA = ("l1", "l2", "linf", "min_l1", "min_l2")


def select_phase(x: Tensor, stride: int, criterion: str, learned: bool = False) -> Tensor:
    """Return the (B, 2) first row and column of the best component of a (B, C, H, W) map.

    Components of equal norm are told apart by their neighbourhoods, then by their layout.
    Along a side that `stride` does not divide, only full-length components compete.

    `learned` saves a pass over the output of a learned layer. There, unlike in a picture,
    different pixels have different norms, so the norms alone can settle a tie.
    """
    x = _reducible(x)
    energy = _energy(x)
    shade = energy if learned else _shade(x)
    texture = _by_phase(_to_integers(_texture(shade)), stride)
    by_row = texture.sum(3)  # (B, H / s, s, s)
    by_column = texture.sum(1).transpose(1, 2)  # (B, W / s, s, s)
    layout = 2 * _layout(by_row) + _layout(by_column.transpose(2, 3)).transpose(1, 2)
    scores = torch.stack(
        [_norm(x, energy, stride, criterion), by_row.sum(1), layout]
    )  # (3, B, s, s)

    rows, columns = (x.shape[2] - 1) % stride + 1, (x.shape[3] - 1) % stride + 1
    return _best_place(scores[:, :, :rows, :columns])


def select_window(x: Tensor, window: tuple[int, int]) -> Tensor:
    """Return the (B, 2) first row and column of the best cyclic window of a (B, C, H, W) map.

    Norms say little after a LayerNorm, so a window is scored by its texture. Equal windows are
    told apart by their first cells, then by their places in the whole map.
    """
    texture = _to_integers(_texture(_shade(_reducible(x))))
    total = _cyclic_sums(_cyclic_sums(texture, window[0], 1), window[1], 2)
    residue = (total + texture) % 1_000_003
    layout = residue * residue + 1  # not linear, so that the sums of two lines rarely tie
    # Rows, columns, rows: two rows of equal sum then differ by what lies in their columns.
    layout = layout + _layout(layout[:, None])
    layout = layout + _layout(layout.mT[:, None]).mT
    layout = layout + _layout(layout[:, None])
    return _best_place(torch.stack([total, texture, layout]))


def _cyclic_sums(values: Tensor, length: int, dim: int) -> Tensor:
    side = values.shape[dim]
    wrapped = torch.arange(side + length, device=values.device) % side
    values = values.index_select(dim, wrapped)
    before = values.cumsum(dim) - values
    return before.narrow(dim, length, side) - before.narrow(dim, 0, side)


def _best_place(scores: Tensor) -> Tensor:
    """The (B, 2) best of (3, B, rows, columns) scores. Each level settles the ties of the last."""
    columns, scores = scores.shape[3], scores.flatten(2)
    ranked = scores[0]
    for level in range(1, 3):
        ranked = scores[level].masked_fill(ranked < ranked.amax(1, keepdim=True), -(1 << 62))
    best = ranked.argmax(1)
    return torch.stack([best // columns, best % columns], 1)


def _reducible(x: Tensor) -> Tensor:
    """A form in which every pixel's channels are summed in one order, and without overflow."""
    x = x.detach() if x.dtype == torch.float64 else x.detach().float()
    return x.contiguous(
        memory_format=torch.contiguous_format if _is_narrow(x) else torch.channels_last
    )


def _is_narrow(x: Tensor) -> bool:
    return x.shape[1] <= 4  # adding whole planes is then several times faster than a reduction


def _sum_channels(x: Tensor) -> Tensor:
    if not _is_narrow(x):
        return x.permute(0, 2, 3, 1).sum(-1)
    total = x[:, 0]
    for channel in range(1, x.shape[1]):
        total = total + x[:, channel]
    return total


def _energy(x: Tensor) -> Tensor:
    if _is_narrow(x):
        return _sum_channels(x * x)
    return torch.linalg.vector_norm(x.permute(0, 2, 3, 1), 2, [-1]).square()


def _shade(x: Tensor) -> Tensor:
    """One value per pixel, which keeps its sign and weighs every channel differently."""
    channel = torch.arange(x.shape[1], device=x.device, dtype=x.dtype)
    return _sum_channels(x * (channel + 2).rsqrt()[:, None, None])


def _norm(x: Tensor, energy: Tensor, stride: int, criterion: str) -> Tensor:
    """Rank the components by the criterion: (B, s, s), larger being better."""
    if criterion == "linf":
        return _by_phase(_to_integers(_to_unit(x.abs().amax(1))), stride).amax([1, 3])
    per_pixel = _sum_channels(x.abs()) if criterion.endswith("l1") else energy
    total = _by_phase(_to_integers(_to_unit(per_pixel)), stride).sum(1).sum(2)
    return -total if criterion.startswith("min_") else total


def _texture(shade: Tensor) -> Tensor:
    """A statistic of each pixel's neighbourhood that mirroring, transposing and negating change."""
    value = shade + 0.618 * shade.roll(-1, 2)
    value = _to_unit(value + 0.414 * value.roll(-1, 1))
    return value * (value + 0.732) / 2


def _layout(lines: Tensor) -> Tensor:
    """Hash where each component lies in the whole map, to tell identical distant objects apart.

    `lines` is (B, n, s, s): a sum for every line (n, s) and every phase across it.
    """
    prime = 1_000_003
    lines = lines % prime
    totals = lines.sum(3).flatten(1)  # (B, n * s)
    count = totals.shape[1]
    # The running sum of a zero-mean cycle, less its own mean, moves with the cycle.
    running = (count * totals - totals.sum(1, keepdim=True)).cumsum(1)
    field = (count * running - running.sum(1, keepdim=True)) % prime
    return (lines * field.view(lines.shape[0], -1, lines.shape[2], 1)).sum(1)


def _to_unit(values: Tensor) -> Tensor:
    return values / values.abs().amax([1, 2], keepdim=True).clamp_min(1e-37)


def _to_integers(values: Tensor) -> Tensor:
    """Fixed point, for values within ±1."""
    return (values * float(1 << 32)).long()


def _by_phase(values: Tensor, stride: int) -> Tensor:
    """(B, H, W) to (B, H / s, s, W / s, s), filled up with zeros."""
    batch, height, width = values.shape
    if height % stride != 0 or width % stride != 0:
        values = F.pad(values, [0, -width % stride, 0, -height % stride])
    return values.reshape(batch, values.shape[1] // stride, stride, -1, stride)
