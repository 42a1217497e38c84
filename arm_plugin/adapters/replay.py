"""Lists a model's conversions, and does them again on another."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from arm_plugin.adapters import aps, arm, blur
from arm_plugin.adapters.record import Step, recorded
from arm_plugin.errors import CheckpointError, UsageError
from arm_plugin.layers.anchored import Anchored
from arm_plugin.layers.aps import Sampler

METHODS: dict[str, Callable[..., Any]] = dict(
    add_arm=arm.add_arm, add_aps=aps.add_aps, add_blur=blur.add_blur
)
_BORN_WITH_APS = ("arm_plugin.models.", "arm_plugin.openmmlab.")


def conversions(model: nn.Module) -> list[Step]:
    """The record. A model from an earlier release's pickle has none, and its layers tell."""
    steps = recorded(model)
    methods = {step["method"] for step in steps}
    names = {module: name for name, module in model.named_modules()}
    for transformer in () if "add_arm" in methods else arm.transformers(model):
        if layers := arm.arms(transformer):
            steps.append(
                dict(method="add_arm", options=layers[0].options, module=names[transformer])
            )
    is_ours = any(type(module).__module__.startswith(_BORN_WITH_APS) for module in names)
    if "add_aps" not in methods and not is_ours and (criteria := aps.criteria(model)):
        steps.append(dict(method="add_aps", options=dict(aps_criterion=min(criteria)), module=""))
    return steps


def steps_in(arguments: Mapping[str, Any]) -> list[Step]:
    """From a config's `backbone`, where each method is True, or a dict of its options."""
    steps = []
    for method in METHODS:
        options = arguments.get(method)
        if not isinstance(options, Mapping | bool | None):
            raise UsageError(f"{method}={options!r} must be True, or a dict of options.")
        if options is True or isinstance(options, Mapping):
            steps.append(dict(method=method, options={} if options is True else options, module=""))
    return steps


def replay(model: nn.Module, steps: Sequence[Step]) -> None:
    for step in steps:
        if step["method"] not in METHODS:
            raise CheckpointError(f"{step['method']} is unknown here. Upgrade arm-plugin.")
        try:
            module = model.get_submodule(step["module"])
        except AttributeError as error:
            raise CheckpointError(
                f"{step['method']} was applied to {step['module']}, which this model lacks."
            ) from error
        METHODS[step["method"]](module, **step["options"])


def sampling(model: nn.Module) -> dict[str, list[Any]]:
    """How each stride samples. APS and blur have no weights, so no key shows a difference there."""
    found = {}
    for name, each in model.named_modules():
        if isinstance(each, Sampler):
            found[name] = [each.stride, each.blur, each.select, each.criterion, each.blur_border]
        elif hasattr(each, "aps_criterion"):
            found[name] = [each.aps_criterion]
        elif isinstance(each, Anchored):
            found[name] = [each.aps_stride, "image", each.aps_frames]
        if (size := blur.blur_before(each)) > 1:
            stride = blur.inherited_stride(each)
            found[f"{name}'s blur"] = [size, stride] if stride > 1 else [size]
    return found
