"""The feature error δ of each layer: equations 10 and 11 of the APS paper."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from arm_plugin.auditing.subject import Subject
from arm_plugin.data.scene import Scene, Shift

_STRIDES = (1, 2, 4, 8, 14, 16, 32, 64)
_MAX_PREFIX_TOKENS = 9


def feature_errors(subject: Subject, scene: Scene) -> dict[str, float]:
    """δ under a circular shift of one pixel down and right, in the order in which layers run."""
    if not isinstance(subject.model, nn.Module) or isinstance(
        subject.model, torch.jit.ScriptModule
    ):
        return {}
    errors: dict[str, float] = {}
    channels_last = getattr(subject.model, "output_fmt", None) == "NHWC"

    def record(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple | list) and output else output
        if (
            name not in errors
            and (maps := _as_maps(output, scene.window, channels_last)) is not None
        ):
            errors[name] = _delta(*maps.float())

    backbone = getattr(getattr(subject.model, "model", None), "backbone", subject.model)
    hooks = [
        layer.register_forward_hook(partial(record, name)) for name, layer in _blocks(backbone)
    ]
    try:
        subject.predict_batch([scene.view(Shift()), scene.view(Shift("circular", 1, 1))])
    finally:
        for hook in hooks:
            hook.remove()
    return errors


def losing_layers(deltas: dict[str, float], count: int = 3) -> list[str]:
    """The layers at which δ rises most above all that came before."""
    peaks = itertools.accumulate(deltas.values(), max, initial=0.0)
    rises = {name: delta - peak for (name, delta), peak in zip(deltas.items(), peaks, strict=False)}
    return sorted((name for name in rises if rises[name] > 1e-6), key=lambda n: -rises[n])[:count]


def _blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Open stages and stacks, but not the blocks in them."""
    for name, child in module.named_children():
        is_stack = any(isinstance(part, nn.ModuleList) for part in child.modules())
        if is_stack or isinstance(child, nn.Sequential) or hasattr(child, "blocks"):
            yield from _blocks(child, f"{prefix}{name}.")
        elif not isinstance(child, nn.Identity | nn.Dropout):
            yield prefix + name, child


def _as_maps(output: Any, size: list[int], channels_last: bool) -> Tensor | None:
    """(2, C, H, W), from maps in either order or from tokens. The input's shape tells which."""
    if not isinstance(output, Tensor) or output.dim() < 3 or len(output) != 2:
        return None
    grids = [tuple((side + up * (s - 1)) // s for side in size) for s in _STRIDES for up in (1, 0)]
    if output.dim() == 3:
        for rows, columns in grids:
            if rows * columns > 1 and 0 <= output.shape[1] - rows * columns <= _MAX_PREFIX_TOKENS:
                return output[:, -rows * columns :].mT.unflatten(2, (rows, columns))
        return None
    orders = [output, output.movedim(-1, 1)][:: -1 if channels_last else 1]
    maps = next((each for each in orders if each.shape[2:] in grids), output)
    return maps if maps.dim() == 4 and maps[0, 0].numel() > 1 else None


def _delta(first: Tensor, second: Tensor) -> float:
    """As a share of the map's variance, so that layers of any scale can be compared."""
    moves = itertools.product((-1, 0, 1), repeat=2)
    error = min((second - first.roll(move, (1, 2))).square().mean() for move in moves)
    return (error / first.var((1, 2), correction=0).mean().clamp_min(1e-20)).item()
