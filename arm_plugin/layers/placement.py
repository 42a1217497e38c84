"""Where `GridLock` has put a batch of pictures, and the way back for a model's answers."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arm_plugin.errors import UsageError
from arm_plugin.ops.anchor import find_anchor, place, spread
from arm_plugin.ops.modes import is_eager
from arm_plugin.ops.sampling import translate

_CANVAS_MULTIPLE = 32  # what most dense models need their input's sides to be a multiple of


@dataclass(frozen=True)
class Placement:
    """Pixel p of each picture of `size` lies at ``p + move`` on a canvas of `canvas`."""

    move: Tensor  # (B, 2) rows and columns
    kept: Tensor  # (B, 2, 2): the first and the last pixel of the canvas that hold the picture
    size: list[int]
    canvas: list[int]

    @classmethod
    def lock(cls, images: Tensor, stride: int, grow: bool) -> tuple[Tensor, "Placement"]:
        """Move (B, C, H, W) pictures so that their anchors lie on the stride's grid."""
        size = list(images.shape[2:])
        if grow:
            move = -find_anchor(images) % stride
            canvas = [side + growth(stride) for side in size]
            last = torch.stack([move[:, axis] + size[axis] - 1 for axis in range(2)], 1)
            kept = torch.stack([move, last], 1)
            return spread(images, move, canvas), cls(move, kept, size, canvas)
        while stride > 1 and 2 * stride > min(size):
            stride //= 2  # a larger move would push much of so small a picture out
        lead = (stride - 1) // 2
        move = (lead - find_anchor(images)) % stride - lead
        moved, kept = place(images, move, max(stride // 8, 1))
        return moved, cls(move, kept, size, size)

    def __getitem__(self, index: int) -> "Placement":
        return replace(self, move=self.move[index, None], kept=self.kept[index, None])

    def restore(self, output: Any) -> Any:
        """Move what a model returned for the whole batch back onto the pictures."""
        if isinstance(output, list | tuple):
            if len(output) == len(self.move) and all(map(self._is_of_one_picture, output)):
                parts = [self[index].restore_one(part) for index, part in enumerate(output)]
            elif isinstance(output, list) and len(output) == len(self.move) and _are_rows(output):
                raise _unknown(output)
            else:
                parts = [self.restore(part) for part in output]
            return getattr(type(output), "_make", type(output))(parts)
        if isinstance(output, Mapping):
            if not any(map(_names_boxes, output)):
                return _with(output, {key: self.restore(value) for key, value in output.items()})
            has_rows = all(np.ndim(output[key][:0]) < 3 for key in output if _names_boxes(key))
            if has_rows and len(self.move) == 1:
                return self.restore_one(output)
            return _with(output, {key: self._field(key, output[key]) for key in output})
        if isinstance(output, np.ndarray):
            return self.restore(torch.as_tensor(output)).numpy()
        if output is None or isinstance(output, Number | str):
            return output
        if isinstance(output, Tensor) and output.shape[:1] == self.move.shape[:1]:
            return output if output.dim() <= 2 else self.maps(output)
        raise _unknown(output)

    def restore_one(self, output: Any) -> Any:
        """The same for what a model returned for this placement's only picture."""
        if isinstance(output, Mapping):
            return _with(output, {key: self._field(key, output[key], True) for key in output})
        if isinstance(output, Tensor | np.ndarray):
            return self.restore(output[None])[0]
        raise _unknown(output)

    def _is_of_one_picture(self, output: Any) -> bool:
        if isinstance(output, Mapping):
            return any(map(_names_boxes, output))
        return list(getattr(output, "shape", ())) == self.canvas

    def _field(self, key: Any, value: Any, alone: bool = False) -> Any:
        """One entry of a detector's dict, which is for the batch or for one picture `alone`."""
        covers_canvas = list(getattr(value, "shape", ()))[-2:] == self.canvas
        has_place = _names_boxes(key) or key in ("masks", "keypoints") or covers_canvas
        if value is None or not has_place or (not covers_canvas and len(value) == 0):
            return value
        values = torch.as_tensor(value)[None] if alone else torch.as_tensor(value)
        if len(values) != len(self.move) or (key == "masks" and not covers_canvas):
            raise _unknown(value)
        if covers_canvas:
            values = self.resample(values, self.size)
        elif key == "keypoints":
            values = self._keypoints(values)
        elif is_eager() and 0 < values.abs().max() <= 1:
            raise _unknown(value)  # shares of the picture's size
        else:
            values = self.boxes(values)
        values = values[0] if alone else values
        return values if isinstance(value, Tensor) else values.numpy()

    def boxes(self, boxes: Tensor) -> Tensor:
        """(B, …, 4) of left, top, right and bottom, which end up within the picture."""
        if boxes.shape[-1] != 4:
            raise _unknown(boxes)
        move = self.move.to(boxes.device).flip(1).repeat(1, 2)
        moved = boxes - move.view(-1, *[1] * (boxes.dim() - 2), 4)
        return moved.clamp(min=0).minimum(moved.new_tensor(self.size[::-1] * 2))

    def _keypoints(self, points: Tensor) -> Tensor:
        """(B, N, K, 2 or more), which start with x and y."""
        moved = points[..., :2] - self.move.to(points.device).flip(1)[:, None, None]
        return torch.cat([moved, points[..., 2:]], -1)

    def maps(self, maps: Tensor) -> Tensor:
        """(B, …, h, w) that cover the canvas, at any resolution. The nearest cell fills a gap."""
        if maps.dim() == 4 and list(maps.shape[1:3]) == self.canvas != list(maps.shape[2:]):
            return self.maps(maps.movedim(3, 1)).movedim(1, 3)
        cells = list(maps.shape[-2:])
        if cells == [1, 1]:
            return maps
        could_be_boxes = maps.dim() == 3 and maps.is_floating_point() and cells != self.canvas
        skew = abs(cells[0] * self.canvas[1] - cells[1] * self.canvas[0])
        if could_be_boxes or skew > sum(self.canvas):
            raise _unknown(maps)
        scales = [cells[axis] / self.canvas[axis] for axis in range(2)]
        size = [max(round(self.size[axis] * scales[axis]), 1) for axis in range(2)]
        if cells == self.canvas or not maps.is_floating_point():
            return self.resample(maps, size)
        shift = -self.move.to(maps.device) * torch.tensor(scales, device=maps.device)
        moved = translate(maps.flatten(1, -3), shift, "replicate").reshape(maps.shape)
        return moved[..., : size[0], : size[1]]

    def resample(self, maps: Tensor, size: list[int]) -> Tensor:
        """Read each picture at `size` from the nearest cells of its (…, h, w) maps."""
        move, kept = self.move.to(maps.device), self.kept.to(maps.device)
        for axis in range(2):
            dim = maps.dim() - 2 + axis
            centres = 2 * torch.arange(size[axis], device=maps.device) + 1
            pixels = centres * self.size[axis] // (2 * size[axis]) + move[:, axis, None]
            pixels = pixels.clamp(kept[:, 0, axis, None], kept[:, 1, axis, None])
            cells = (2 * pixels + 1) * maps.shape[dim] // (2 * self.canvas[axis])
            shape = [len(maps)] + [1] * (maps.dim() - 1)
            shape[dim] = size[axis]
            wanted = [*maps.shape[:dim], size[axis], *maps.shape[dim + 1 :]]
            maps = maps.gather(dim, cells.view(shape).expand(wanted))
        return maps


def growth(stride: int) -> int:
    return -(-stride // _CANVAS_MULTIPLE) * _CANVAS_MULTIPLE


def _names_boxes(key: Any) -> bool:
    return str(key).endswith(("box", "boxes"))


def _are_rows(outputs: list[Any]) -> bool:
    """One table for each picture holds boxes, even where it has as many rows as the batch."""
    return all(isinstance(each, list) or getattr(each, "ndim", 0) == 2 for each in outputs)


def _with(mapping: Any, changes: dict[str, Any]) -> Any:
    mapping = copy.copy(mapping)
    for key, value in changes.items():
        mapping[key] = value
    return mapping


def _unknown(output: Any) -> UsageError:
    found = tuple(output.shape) if hasattr(output, "shape") else type(output).__name__
    return UsageError(
        f"GridLock cannot tell how to move {found} back onto the picture. Wrap the model in a "
        "function that returns (B, classes) logits, maps that cover its input, or for each image "
        "a dict whose boxes are left, top, right and bottom in pixels."
    )
