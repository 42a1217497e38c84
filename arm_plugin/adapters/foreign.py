"""Adds ARM to the ViTs and Swins of transformers, torchvision and mmpretrain.

They are known by name, so that no library is imported for a model that is not its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from arm_plugin.adapters.guards import close_arm_on_load
from arm_plugin.adapters.places import new_arm, other_places
from arm_plugin.adapters.swapping import override
from arm_plugin.layers import attached
from arm_plugin.layers.arm_options import ARMOptions, first_quarter

Equipper = Callable[[Any, ARMOptions], None]


def equipper(model: nn.Module) -> Equipper | None:
    names = ((base.__module__.partition(".")[0], base.__name__) for base in type(model).__mro__)
    return next((partial(_equip, _FAMILIES[name]) for name in names if name in _FAMILIES), None)


def _equip(equip_blocks: Equipper, model: nn.Module, options: ARMOptions) -> None:
    with other_places(model, options, "replicate"):
        equip_blocks(model, options)
    close_arm_on_load(model)


def _equip_vit(model: Any, options: ARMOptions, site: str, prefix: int | None = None) -> None:
    blocks = [each for each in model.modules() if site in dict(each.named_children())]
    blocks = [each for each in blocks if not any(b in each.children() for b in blocks)]
    layout = attached.Layout(model.num_extra_tokens if prefix is None else prefix)
    for index in options.block_indices(len(blocks), first_quarter(blocks)):
        _attach(blocks[index], site, options, layout)
    patches: Any = next(each for each in model.modules() if isinstance(each, nn.Conv2d))
    patches.arm_layout = layout
    patches.register_forward_hook(attached.note_patches)


def _swin_blocks(model: nn.Module, options: ARMOptions) -> list[Any]:
    stages: list[Any] = [each.blocks for each in model.modules() if hasattr(each, "blocks")]
    blocks = [block for stage in stages for block in stage]
    return [blocks[index] for index in options.block_indices(len(blocks), len(stages[0]))]


def _equip_transformers_swin(model: Any, options: ARMOptions) -> None:
    for block in _swin_blocks(model, options):
        _attach(block, "drop_path", options, attached.Layout())
        block.register_forward_pre_hook(attached.note_windows)


def _equip_mmpretrain_swin(model: Any, options: ARMOptions) -> None:
    for block in _swin_blocks(model, options):
        _attach(block, "attn", options, attached.Layout())
        block.attn.register_forward_pre_hook(attached.note_grid)


def _equip_torchvision_swin(model: Any, options: ARMOptions) -> None:
    blocks = [each for each in model.modules() if hasattr(each, "attn")]
    for index in options.block_indices(len(blocks), len(model.features[1])):
        _attach(blocks[index], "attn", options, attached.Layout())
        blocks[index].attn.register_forward_pre_hook(attached.note_shift)


def _attach(block: nn.Module, site: str, options: ARMOptions, layout: attached.Layout) -> None:
    norm = next(each for each in block.modules() if isinstance(each, nn.LayerNorm))
    layer: Any = block.get_submodule(site)
    layer.arm, layer.arm_layout = new_arm(norm, len(norm.weight), options, "replicate"), layout
    override(layer, attached.FilteredOutput)


_VIT = partial(_equip_vit, site="attention", prefix=1)
_FAMILIES: dict[tuple[str, str], Equipper] = {
    ("transformers", "ViTModel"): _VIT,
    ("transformers", "DeiTModel"): partial(_VIT, prefix=2),
    ("transformers", "Dinov2Model"): _VIT,
    ("transformers", "Dinov2Backbone"): _VIT,
    ("transformers", "SwinModel"): _equip_transformers_swin,
    ("transformers", "SwinBackbone"): _equip_transformers_swin,
    ("transformers", "SwinEncoder"): _equip_transformers_swin,
    ("torchvision", "SwinTransformer"): _equip_torchvision_swin,
    ("torchvision", "VisionTransformer"): partial(_VIT, site="self_attention"),
    ("mmpretrain", "SwinTransformer"): _equip_mmpretrain_swin,
    ("mmpretrain", "VisionTransformer"): partial(_equip_vit, site="attn"),
}
