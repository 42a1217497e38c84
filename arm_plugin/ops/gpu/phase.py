"""The choice of phase in four launches. Only integers are accumulated, so no order matters.

Each sample has one row of int64 `scores`: the bits of its largest norm and of its largest shade,
then a norm for each phase, then a hash for each phase.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arm_plugin.ops.gpu import launch, tile


@triton.jit
def _score_pixels(
    x: tl.tensor,
    planes: tl.tensor,
    scores: tl.tensor,
    channels: int,
    height: int,
    width: int,
    sample_stride: int,
    channel_stride: int,
    row_stride: int,
    column_stride: int,
    STRIDE: tl.constexpr,
    NORM: tl.constexpr,
    MARKS: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    area = height * width
    sample = (tl.program_id(0) // tl.cdiv(area, PIXELS)).to(tl.int64)
    pixel = (tl.program_id(0) % tl.cdiv(area, PIXELS)).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)
    source = (
        x + sample * sample_stride + pixel // width * row_stride + pixel % width * column_stride
    )
    norms, shades = (
        tl.zeros((PIXELS, CHANNELS), tl.float32),
        tl.zeros((PIXELS, CHANNELS), tl.float32),
    )
    for first in range(0, channels, CHANNELS):
        channel = (first + tl.arange(0, CHANNELS)).to(tl.int64)[None, :]
        live = (pixel[:, None] < area) & (channel < channels)
        values = tl.load(source[:, None] + channel * channel_stride, live, 0.0).to(tl.float32)
        if NORM == "l2":
            norms += values * values
        elif NORM == "l1":
            norms += tl.abs(values)
        else:
            norms = tl.maximum(norms, tl.abs(values))
        if MARKS == "shade":
            shades += values * tl.rsqrt(channel.to(tl.float32) + 2)
        elif MARKS == "channels":
            shades = tl.abs(values)
    norm = tl.max(norms, 1) if NORM == "linf" else tl.sum(norms, 1)
    shade = tl.max(shades, 1) if MARKS == "channels" else tl.sum(shades, 1)
    tl.store(planes + 2 * sample * area + pixel, norm, pixel < area)
    tl.store(planes + (2 * sample + 1) * area + pixel, shade, pixel < area)
    # The bits of floats without a sign are in the order of their values.
    own = scores + sample * (2 + 2 * STRIDE * STRIDE)
    tl.atomic_max(own, tl.max(norm).to(tl.int32, bitcast=True).to(tl.int64))
    tl.atomic_max(own + 1, tl.max(tl.abs(shade)).to(tl.int32, bitcast=True).to(tl.int64))


@triton.jit
def _largest(place: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.load(place).to(tl.int32).to(tl.float32, bitcast=True), 1e-30)


@triton.jit
def _hash_line(
    hashes: tl.tensor, side: tl.tensor, FACTOR: tl.constexpr, LINE: tl.constexpr
) -> tl.tensor:
    """`LINE` is the first power of two that holds `side`."""
    factor = tl.full((), FACTOR, tl.int64)
    reach = 1
    while reach < LINE:
        ahead = tl.gather(hashes, (tl.arange(0, LINE) + reach) % side, 0)
        hashes = ahead + hashes * factor.to(tl.int32)
        factor = factor * factor % 536_870_909 * 4 + 2
        reach *= 2
    return hashes ^ (hashes >> 15)


@triton.jit
def _score_rows(
    x: tl.tensor,
    planes: tl.tensor,
    scores: tl.tensor,
    hashes: tl.tensor,
    channels: int,
    height: int,
    width: int,
    sample_stride: int,
    channel_stride: int,
    row_stride: int,
    column_stride: int,
    STRIDE: tl.constexpr,
    NORM: tl.constexpr,
    MARKS: tl.constexpr,
    LINE: tl.constexpr,
) -> None:
    sample, row = (
        (tl.program_id(0) // height).to(tl.int64),
        (tl.program_id(0) % height).to(tl.int64),
    )
    column = tl.arange(0, LINE).to(tl.int64)
    live, own = column < width, scores + sample * (2 + 2 * STRIDE * STRIDE)
    line = planes + (2 * sample * height + row) * width + column
    unit = tl.div_rn(tl.load(line, live, 0.0), _largest(own))
    norms = (unit * 4294967296.0).to(tl.int64)
    for phase in range(STRIDE):
        members = tl.where(column % STRIDE == phase, norms, 0)
        if NORM == "linf":
            tl.atomic_max(own + 2 + row % STRIDE * STRIDE + phase, tl.max(members))
        else:
            tl.atomic_add(own + 2 + row % STRIDE * STRIDE + phase, tl.sum(members))

    if MARKS == "channels":
        source = x + sample * sample_stride + row * row_stride + column * column_stride
        marks = tl.zeros((LINE,), tl.int32)
        for channel in range(channels):
            values = tl.load(source + channel * channel_stride, live, 0.0).to(tl.float32)
            marks = marks * 1_000_003 + tl.div_rn(values, _largest(own + 1) * 8.1e-8).to(tl.int32)
    else:
        if MARKS == "shade":
            unit = tl.div_rn(tl.load(line + height * width, live, 0.0), _largest(own + 1))
        marks = (unit * 12_345_679.0).to(tl.int32)
    # Transposed, so that the next launch reads whole lines too.
    place = hashes + (sample * width + column) * height + row
    tl.store(place, _hash_line(marks, width, 1_103_515_246, LINE), live)


@triton.jit
def _hash_columns(
    hashes: tl.tensor,
    scores: tl.tensor,
    height: int,
    width: int,
    STRIDE: tl.constexpr,
    LINE: tl.constexpr,
) -> None:
    line, row = tl.program_id(0).to(tl.int64), tl.arange(0, LINE)
    values = _hash_line(
        tl.load(hashes + line * height + row, row < height, 0), height, 1_640_531_526, LINE
    )
    own = scores + line // width * (2 + 2 * STRIDE * STRIDE) + 2 + STRIDE * STRIDE
    for phase in range(STRIDE):
        largest = tl.max(tl.where((row % STRIDE == phase) & (row < height), values, 0))
        tl.atomic_max(own + phase * STRIDE + line % width % STRIDE, largest.to(tl.int64))


@triton.jit
def _choose(
    scores: tl.tensor,
    out: tl.tensor,
    rows: int,
    columns: int,
    sign: int,
    STRIDE: tl.constexpr,
    PHASES: tl.constexpr,
) -> None:
    sample, phase = tl.program_id(0).to(tl.int64), tl.arange(0, PHASES)
    competes = (phase // STRIDE < rows) & (phase % STRIDE < columns)
    own = scores + sample * (2 + 2 * STRIDE * STRIDE) + 2 + phase
    norms = tl.where(competes, sign * tl.load(own, competes, 0), -(1 << 62))
    hashes = tl.load(own + STRIDE * STRIDE, competes, -1)
    best = tl.argmax(tl.where(norms == tl.max(norms), hashes, -1), 0)
    tl.store(out + 2 * sample, best // STRIDE)
    tl.store(out + 2 * sample + 1, best % STRIDE)


def select_phase(x: Tensor, stride: int, criterion: str, learned: bool) -> Tensor:
    batch, channels, height, width = x.shape
    norm = criterion.removeprefix("min_")
    marks = "norm" if learned and norm == "l2" else "channels" if channels <= 4 else "shade"
    planes = x.new_empty(batch, 2, height, width, dtype=torch.float32)
    hashes = x.new_empty(batch, width, height, dtype=torch.int32)
    scores = x.new_zeros(batch, 2 + 2 * stride**2, dtype=torch.long)
    out = scores.new_empty(batch, 2)
    layout, block = (*x.shape[1:], *x.stride()), tile(channels)
    kind = dict(STRIDE=stride, NORM=norm, MARKS=marks)
    row, column = triton.next_power_of_2(width), triton.next_power_of_2(height)

    programs = batch * triton.cdiv(height * width, block["PIXELS"])
    launch(_score_pixels, programs, x, planes, scores, *layout, **kind, **block)
    launch(_score_rows, batch * height, x, planes, scores, hashes, *layout, **kind, LINE=row)
    launch(_hash_columns, batch * width, hashes, scores, height, width, STRIDE=stride, LINE=column)
    competing = ((height - 1) % stride + 1, (width - 1) % stride + 1)
    sign, phases = -1 if norm != criterion else 1, triton.next_power_of_2(stride**2)
    launch(_choose, batch, scores, out, *competing, sign, STRIDE=stride, PHASES=phases)
    return out
