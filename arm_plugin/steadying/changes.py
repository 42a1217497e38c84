"""What is added to the copy before it is tuned."""

from typing import Any

import torch
from torch import Tensor

from arm_plugin.adapters import arm
from arm_plugin.adapters.aps import add_aps
from arm_plugin.adapters.blur import add_blur, blurred_layers
from arm_plugin.auditing.spectrum import pan_length, strides_of
from arm_plugin.data.collection import Sample, readable
from arm_plugin.data.views import Scene, Shift
from arm_plugin.inference import Predictor
from arm_plugin.metrics.spectrum import PERIODS, change_by_period, pan_offsets
from arm_plugin.steadying.features import backbone_of, features
from arm_plugin.steadying.pairs import window_of

_PANNED = 8
_COVERED = 0.85  # of the change over one pixel


def add_anti_aliasing(
    copy: Predictor, ends: list[str], samples: list[Sample], size: list[int]
) -> str:
    """Returns what was added."""
    if any(True for _ in arm.transformers(copy.model.get_submodule(backbone_of(copy)))):
        arm.add_arm(copy.model.get_submodule(backbone_of(copy)))
        return "ARM"
    if blurred_layers(copy.model):
        return "nothing, as it has a blur"
    pictures = readable(samples[:_PANNED], {}, copy.preprocessing.reading)
    scenes = [copy.scene(sample, picture) for sample, picture in pictures]
    changes = sum(
        (_change(copy, ends[-1], each, size) for each in scenes), torch.zeros(len(PERIODS))
    )
    period = PERIODS[int((changes.cumsum(0) < _COVERED * changes.sum()).sum())]
    strides = strides_of(copy, torch.zeros(len(scenes[0].view(Shift())), *size))
    inside = [name for name in strides if name.startswith(backbone_of(copy))]
    needy = [name for name in inside if not _can_learn_a_blur(copy.model.get_submodule(name))]
    longest = max(period, min((strides[name] for name in needy), default=0))
    if not (layers := [name for name in needy if strides[name] <= longest]):
        return "nothing, as no stride takes a blur"
    add_blur(copy.model, layers)
    return f"a blur at {', '.join(layers)}"


def add_one_choice(copy: Predictor) -> None:
    add_aps(copy.model.get_submodule(backbone_of(copy)), aps_select="image")


def _can_learn_a_blur(layer: Any) -> bool:
    return isinstance(layer, torch.nn.Conv2d) and layer.kernel_size[0] >= 3 * layer.stride[0]


@torch.no_grad()
def _change(predictor: Predictor, last: str, whole: Scene, size: list[int]) -> Tensor:
    """The audit's spectrum, but of the pooled last map, which every task has."""
    scene = window_of(whole, size, 1)
    views = [scene.view(Shift("subpixel", 0, x)) for x in pan_offsets(pan_length(scene))]
    batches = torch.stack(views).to(predictor.device).split(8)
    pooled = torch.cat([features(predictor, [last], each)[0].mean((2, 3)) for each in batches])
    return change_by_period(pooled.cpu(), 1)
