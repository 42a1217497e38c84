"""Steadier answers on crops of one scene, from a model that stays as it is."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from arm_plugin.errors import UsageError, check_integer
from arm_plugin.layers.placement import Placement

USUAL_STRIDE = 32


class GridLock(nn.Module):
    """Moves each picture so that one of its features lands on the model's stride grid.

    The model runs on the moved picture, and its boxes, masks and label maps are moved back. This
    helps where content moves by whole pixels. It does not help against sub-pixel motion or noise.

    Args:
        model: A classifier, detector or segmenter: any callable on (B, C, H, W) pictures, or on a
            list of (C, H, W) ones.
        stride: The model's total stride. By default a timm model's own, else 32.
        grow: Enlarge the input by the stride, rounded up to 32 pixels, so that the move pushes
            nothing out. For detectors and segmenters that take any size.

    >>> import torch
    >>> scene = torch.rand(1, 3, 100, 100)
    >>> locked = GridLock(lambda images: images[:, 0] > 0.5, grow=True)
    >>> torch.equal(locked(scene), scene[:, 0] > 0.5)
    True
    """

    def __init__(
        self, model: Callable[..., Any], stride: int | None = None, grow: bool = False
    ) -> None:
        super().__init__()
        if not callable(model):
            raise UsageError(f"GridLock needs a model or a function, not {model!r}.")
        self.model = model
        self.stride = _total_stride(model) if stride is None else stride
        check_stride(self.stride)
        self.grow = grow
        self.training = getattr(model, "training", False)

    def forward(self, images: Tensor | Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        """Further arguments reach the model as they are."""
        if getattr(self.model, "training", False) and (args or kwargs):
            raise UsageError(
                "GridLock would move the pictures away from their targets. Train the model "
                "itself, and call .eval() before you use it locked."
            )
        if _is_batch(images):
            moved, placement = Placement.lock(images, self.stride, self.grow)  # type: ignore[arg-type]
            return placement.restore(self.model(moved, *args, **kwargs))
        if not isinstance(images, list | tuple) or not all(
            isinstance(image, Tensor) and _is_batch(image[None]) for image in images
        ):
            found = tuple(images.shape) if isinstance(images, Tensor) else type(images).__name__
            raise UsageError(
                f"GridLock takes a (B, C, H, W) tensor or a list of (C, H, W) ones, not {found}."
            )
        locked = [Placement.lock(image[None], self.stride, self.grow) for image in images]
        outputs = self.model([moved[0] for moved, _ in locked], *args, **kwargs)
        if isinstance(outputs, Tensor) and outputs.dim() <= 2:
            return outputs
        if not isinstance(outputs, list | tuple) or len(outputs) != len(images):
            raise UsageError(
                "For a list of pictures, GridLock needs a list with a result for each."
            )
        return [place.restore_one(each) for (_, place), each in zip(locked, outputs, strict=True)]

    def extra_repr(self) -> str:
        return f"stride={self.stride}, grow={self.grow}"


def check_stride(stride: int) -> None:
    check_integer("stride", stride, 1, 256)


def _is_batch(images: Any) -> bool:
    return isinstance(images, Tensor) and images.dim() == 4


def _total_stride(model: Any) -> int:
    features = getattr(model, "feature_info", None)
    described = getattr(features, "info", features)
    return int(described[-1]["reduction"]) if described else USUAL_STRIDE
