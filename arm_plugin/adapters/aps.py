"""Adds APS to any convolutional classifier, by one rule for "a block that downsamples".

Such a block is the outermost module that shrinks a map in a single step, on however many parallel
branches. It chooses a phase from its input, moves the input there, and runs its own code. A plain
`Sequential` is opened instead, because hosts slice those and call their parts.
"""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch.fx
from timm.layers import BlurPool2d, to_2tuple
from torch import Tensor, nn

from arm_plugin.adapters import record, tracing
from arm_plugin.adapters.guards import restore_tables_on_load
from arm_plugin.adapters.options import only_options
from arm_plugin.adapters.resnet import set_padding
from arm_plugin.adapters.swapping import become, extend
from arm_plugin.errors import UsageError, is_integer
from arm_plugin.layers.aps import (
    APSOptions,
    SampledMaxPool2d,
    Sampler,
    SamplingOptions,
    StemConv2d,
    select_block_phase,
)
from arm_plugin.ops.gather import roll

torch.fx.wrap("roll")

Model = TypeVar("Model", bound=nn.Module)
Block = tuple[str, int, bool]  # a name, a stride, and whether it reads a learned map
_PROBE_SIDE = 128


def add_aps(model: Model, input_size: tracing.Size | None = None, **options: Any) -> Model:
    """Make a convolutional classifier exactly invariant to circular shifts, in place.

    Its weights and keys are kept. Its outputs change: it now pads circularly.

    Args:
        model: Such as timm's or torchvision's ResNet or ResNeXt, or timm's ConvNeXt, RegNet or
            MobileNetV2.
        input_size: The probe's (channels, height, width), for a model that needs a certain one.
        options: `aps_criterion`.

    Raises:
        UsageError: The result would not be invariant. The model is then unchanged.
    """
    chosen = _read_options(model, options)
    size = _probe_size(model, input_size)
    twin = tracing.stand_in(model)
    blocks = list(_blocks(twin, "", tracing.shrinkage(twin, size), size[1:]))
    _convert(twin, blocks, chosen)
    if fault := tracing.find_fault(twin, size):
        uneven = size[1] % 32 or size[2] % 32
        hint = "The total stride must divide input_size." if uneven else "GridLock takes any model."
        raise UsageError(
            f"add_aps cannot make {type(model).__name__} exactly invariant at {size[1]}×{size[2]}, "
            f"and has left it unchanged: {fault}. {hint}"
        )
    _convert(model, blocks, chosen)
    restore_tables_on_load(model)
    record.note(model, "add_aps", dict(options, input_size=size))
    return model


def _read_options(model: nn.Module, arguments: dict[str, Any]) -> APSOptions:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise UsageError(f"add_aps needs an eager torch module, not {type(model).__name__}.")
    options = only_options(APSOptions, {"aps_select": "input", **arguments})
    for name, value in dict(aps_select="input", blur=1, padding_mode="circular").items():
        if getattr(options, name) != value:
            raise UsageError(
                f"add_aps offers only {name}={value!r}. resnet18_aps and its kin take "
                f"{name}={arguments[name]!r}, and load the same weights."
            )
    if "aps_criterion" in arguments and (other := criteria(model) - {options.aps_criterion}):
        raise UsageError(
            f"This model has APS already, with aps_criterion={min(other)!r}. For "
            f"{options.aps_criterion!r}, convert a model that has none."
        )
    return options


def criteria(model: nn.Module) -> set[str]:
    """Those of the choices of phase that `model` already makes."""
    found = {
        each.criterion if isinstance(each, Sampler) else getattr(each, "aps_criterion", "none")
        for each in model.modules()
    }
    return found - {"none"}


def _probe_size(model: nn.Module, input_size: tracing.Size | None) -> tracing.Size:
    if input_size is not None:
        is_size = isinstance(input_size, tuple | list) and len(input_size) == 3
        if not is_size or not all(is_integer(side) and 0 < side <= 1024 for side in input_size):
            raise UsageError(
                f"input_size={input_size!r} must be (channels, height, width), each up to 1024."
            )
        return tuple(input_size)
    channels = next((m.in_channels for m in model.modules() if isinstance(m, nn.Conv2d)), 3)
    described = getattr(model, "pretrained_cfg", {})
    if described.get("fixed_input_size"):
        return (channels, *described["input_size"][1:])
    return (channels, _PROBE_SIDE, _PROBE_SIDE)


def _blocks(
    module: nn.Module,
    name: str,
    steps: dict[str, set[tuple[tracing.Size, int]]],
    side: tracing.Size,
) -> Iterator[Block]:
    own = steps.get(name, set())
    inside = (steps.get(inner, set()) for inner, _ in module.named_modules(prefix=name))
    is_one_step = len({factor for _, factor in own}) == 1 and all(each <= own for each in inside)
    if is_one_step and not isinstance(module, nn.Sequential):
        if not criteria(module):
            size, stride = max(own)
            yield name, stride, size != side
        return
    for child_name, child in module.named_children():
        yield from _blocks(child, f"{name}.{child_name}".lstrip("."), steps, side)


def _convert(model: nn.Module, blocks: list[Block], options: APSOptions) -> None:
    for name, stride, learned in blocks:
        block: Any = model.get_submodule(name)
        sampler = Sampler(stride, options, learned).train(block.training)
        if type(block) is nn.Conv2d and _pads_with_numbers(block):
            extend(block, StemConv2d).sampler = sampler
            block.padding_mode = "circular"
        elif _is_centred_max_pool(block):
            _sample_pool(block, sampler)
        else:
            # Plain attributes: some blocks call every child that they have, in order.
            block.aps_stride, block.aps_criterion = stride, options.aps_criterion
            block.aps_learned = learned
            block.register_forward_pre_hook(_move_to_phase)
    for layer in list(model.modules()):
        if _is_centred_max_pool(layer):
            stride = to_2tuple(layer.stride)[0]
            _sample_pool(layer, Sampler(stride, SamplingOptions()).train(layer.training))
        elif isinstance(layer, BlurPool2d):
            layer.pad_mode = "circular"
        elif isinstance(layer, nn.Conv2d) and layer.padding not in ("valid", (0, 0)):
            layer.padding_mode = "circular"
            if _pads_with_numbers(layer):
                set_padding(layer, "circular")


def _move_to_phase(block: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
    phase = select_block_phase(inputs[0], block.aps_stride, block.aps_criterion, block.aps_learned)
    return (roll(inputs[0], -phase),)


def _pads_with_numbers(conv: nn.Conv2d) -> bool:
    return not isinstance(conv.padding, str)


def _is_centred_max_pool(layer: Any) -> bool:
    if type(layer) is not nn.MaxPool2d or layer.return_indices:
        return False
    size, stride = to_2tuple(layer.kernel_size)[0], to_2tuple(layer.stride)[0]
    found = [to_2tuple(n) for n in (layer.kernel_size, layer.stride, layer.padding, layer.dilation)]
    is_plain = found == [to_2tuple(n) for n in (size, stride, size // 2, 1)]
    return is_plain and size % 2 == 1 and not (layer.ceil_mode and stride > 1)


def _sample_pool(pool: Any, sampler: Sampler) -> None:
    become(pool, SampledMaxPool2d)
    pool.kernel_size, pool.sampler = to_2tuple(pool.kernel_size)[0], sampler
