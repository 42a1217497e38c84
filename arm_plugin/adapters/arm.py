"""Adds ARM to a transformer, whichever host built it.

Each family registers one function with `equip`. Both `add_arm` and the constructors of our own
models call that function.
"""

import dataclasses
import importlib
from collections.abc import Iterator, Sequence
from functools import singledispatch
from typing import Any, TypeVar

import numpy as np
from torch import nn

from arm_plugin.adapters import foreign, record
from arm_plugin.adapters.options import only_options
from arm_plugin.adapters.places import new_arm, other_places
from arm_plugin.adapters.swapping import extend
from arm_plugin.errors import UsageError
from arm_plugin.layers.arm import ARM, ARMOptions, check_closes
from arm_plugin.layers.arm_options import without_preset

Model = TypeVar("Model", bound=nn.Module)


@singledispatch
def equip(model: nn.Module, options: ARMOptions) -> None:
    """Give one transformer an open ARM."""
    raise UsageError(
        f"add_arm found no transformer that it knows in {type(model).__name__}. It takes timm's "
        "VisionTransformer class (ViT, DeiT), Swin and SwinV2, transformers' ViT, DeiT, DINOv2 and "
        "Swin, the ViT and Swin of torchvision, mmpretrain and mmseg, and mmdet's Swin. For a "
        "convolutional network, use add_aps."
    )


def add_arm(model: Model, **options: Any) -> Model:
    """Add a closed ARM to a transformer, in place. Outputs are unchanged until it is fine-tuned.

    Args:
        model: A ViT or Swin of timm, transformers, torchvision or OpenMMLab, or a module that
            holds one, such as a detector.
        options: The `arm_*` arguments of our models.
    """
    chosen = only_options(ARMOptions, options)
    if not isinstance(model, nn.Module):
        raise UsageError(f"add_arm needs a torch module, not {type(model).__name__}.")
    bases = (base for module in model.modules() for base in type(module).__mro__)
    if any(base.__module__.partition(".")[0] in ("mmdet", "mmseg") for base in bases):
        importlib.import_module("arm_plugin.openmmlab")  # which registers their families
    for transformer in list(transformers(model)) or [model]:
        if present := arms(transformer):
            _check_same(present[0].options, chosen, given=list(without_preset(options)))
            continue
        check_closes(chosen.arm_modulation)
        (foreign.equipper(transformer) or equip)(transformer, chosen)
        for arm in arms(transformer):
            arm.reset_parameters(gate=0.0)
        record.note(transformer, "add_arm", options)
    return model


def transformers(module: nn.Module) -> Iterator[nn.Module]:
    if foreign.equipper(module):  # whose parts may be known too
        yield module
        return
    inner = [found for child in module.children() for found in transformers(child)]
    is_known = equip.dispatch(type(module)) is not equip.dispatch(nn.Module)
    yield from inner or ([module] if is_known else [])


def arms(model: nn.Module) -> list[ARM]:
    return [module for module in model.modules() if isinstance(module, ARM)]


def _check_same(present: dict[str, Any], options: ARMOptions, given: list[str]) -> None:
    wanted = dataclasses.asdict(options)
    for name in given:
        if not np.array_equal(wanted[name], present[name]):  # a list may stand for a tuple
            raise UsageError(
                f"This model has ARM already, with {name}={present[name]!r}. For "
                f"{name}={wanted[name]!r}, convert a model that has none."
            )


def attach_arm(
    blocks: Sequence[nn.Module],
    block_class: type[nn.Module],
    options: ARMOptions,
    default_count: int,
    border: str = "replicate",
    model: nn.Module | None = None,
) -> None:
    """Give the chosen blocks an `arm` and the subclass that calls it, and `model` the others."""
    chosen = [blocks[index] for index in options.block_indices(len(blocks), default_count)]
    known = [getattr(base, "forward", None) for base in block_class.__mro__]
    for block in chosen:
        if type(block).forward not in known or "forward" in vars(block):
            raise UsageError(
                f"ARM cannot go into {type(block).__name__}: it has a forward method of its own, "
                "and ARM extends that of the host's plain block."
            )
    with other_places(model or nn.Module(), options, border):
        made = [new_arm(last, last.out_features, options, border) for last in map(_output, chosen)]
        for block, arm in zip(chosen, made, strict=True):
            extend(block, block_class).add_module("arm", arm)


def _output(block: nn.Module) -> Any:
    """Every host's attention ends in a Linear that projects to the block's width."""
    layers = block.get_submodule("attn").named_modules()
    return [layer for name, layer in layers if name.endswith("proj")][-1]


def modulation_names(model: nn.Module) -> set[str]:
    """ARM's gates and scales, which weight decay must leave alone."""
    names = (name for name, _ in model.named_parameters())
    return {name for name in names if name.endswith((".arm.gate", ".arm.scale"))}
