"""Where `GridLock` has put a batch of pictures, and the way back for a model's answers."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from arm_plugin.errors import UsageError
from arm_plugin.ops.anchor import find_anchor, place, spread
from arm_plugin.ops.modes import is_eager
from arm_plugin.ops.outputs import PLACED, Parser, Part, UnknownOutput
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

    def restore(self, output: Any, alone: bool = False) -> Any:
        """Move a model's output back: that for the batch, or that for its only picture `alone`."""
        parser = Parser(self.move.shape[0], self.canvas, self._restore_part)
        try:
            return parser.one(output, 0) if alone else parser.whole(output)
        except UnknownOutput as error:
            raise UsageError(
                f"GridLock cannot tell how to move {error.found} back onto the picture. Wrap the "
                "model in a function that returns (B, classes) logits, maps that cover its input, "
                "or for each image a dict whose boxes are left, top, right and bottom in pixels."
            ) from None

    def restore_one(self, output: Any) -> Any:
        return self.restore(output, alone=True)

    def _restore_part(self, part: Part) -> Any:
        covers_canvas = list(getattr(part.value, "shape", ()))[-2:] == self.canvas
        has_place = part.role in ("plain", "masks", *PLACED)
        if not covers_canvas and not has_place:
            return part.value
        try:
            values = part.tensor()
        except (TypeError, ValueError):  # such as polygons of several lengths
            raise UnknownOutput(part.value) from None
        if part.role != "plain" and not covers_canvas and values.numel() == 0:
            return part.value
        own = self if part.picture is None else self[part.picture]
        if values.shape[:1] != own.move.shape[:1]:
            raise UnknownOutput(part.value)
        if part.role == "plain":
            return part.value if values.dim() <= 2 else part.like(own.maps(values))
        if covers_canvas:
            return part.like(own.resample(values, self.size))
        is_in_shares = is_eager() and 0 < values.abs().max() <= 1  # of the picture's size
        if part.role == "boxes" and not is_in_shares:
            return part.like(own.boxes(values))
        widths = {"points": (2, 3), "sized boxes": (4,)}.get(part.role, ())
        if is_in_shares or values.shape[-1] not in widths:
            raise UnknownOutput(part.value)
        return part.like(own._points(values))

    def boxes(self, boxes: Tensor) -> Tensor:
        """(B, …, 4) of left, top, right and bottom, which end up within the picture."""
        if boxes.shape[-1] != 4:
            raise UnknownOutput(boxes)
        move = self.move.to(boxes.device).flip(1).repeat(1, 2)
        moved = boxes - move.view(-1, *[1] * (boxes.dim() - 2), 4)
        return moved.clamp(min=0).minimum(moved.new_tensor(self.size[::-1] * 2))

    def _points(self, points: Tensor) -> Tensor:
        """(B, …, 2 or more), which start with x and y."""
        move = self.move.to(points.device).flip(1).view(-1, *[1] * (points.dim() - 2), 2)
        return torch.cat([points[..., :2] - move, points[..., 2:]], -1)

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
            raise UnknownOutput(maps)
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
            shape = [maps.shape[0]] + [1] * (maps.dim() - 1)
            shape[dim] = size[axis]
            wanted = [*maps.shape[:dim], size[axis], *maps.shape[dim + 1 :]]
            maps = maps.gather(dim, cells.view(shape).expand(wanted))
        return maps


def growth(stride: int) -> int:
    return -(-stride // _CANVAS_MULTIPLE) * _CANVAS_MULTIPLE
