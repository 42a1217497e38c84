"""Adds ARM to the ViTs and Swins of transformers and torchvision.

They are known by name, so that neither library is imported for a model that is not theirs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from arm_plugin.adapters.guards import close_arm_on_load
from arm_plugin.adapters.swapping import override
from arm_plugin.layers import attached
from arm_plugin.layers.arm import ARM, ARMOptions

Equipper = Callable[[Any, ARMOptions], None]


def equipper(model: nn.Module) -> Equipper | None:
    names = ((base.__module__.partition(".")[0], base.__name__) for base in type(model).__mro__)
    return next((_FAMILIES[name] for name in names if name in _FAMILIES), None)


def _equip_vit(model: Any, options: ARMOptions, embedding: str, site: str, prefix: int) -> None:
    blocks = [each for each in model.modules() if site in dict(each.named_children())]
    blocks = [each for each in blocks if not any(b in each.children() for b in blocks)]
    layout, patches = attached.Layout(prefix), model.get_submodule(embedding)
    for index in options.block_indices(len(blocks), max(len(blocks) // 4, 1)):
        _attach(blocks[index], site, options, layout)
    patches.arm_layout = layout
    patches.register_forward_hook(attached.note_patches)


def _equip_transformers_swin(model: Any, options: ARMOptions) -> None:
    blocks = [block for stage in model.layers for block in stage.blocks]
    for index in options.block_indices(len(blocks), len(model.layers[0].blocks)):
        _attach(blocks[index], "drop_path", options, attached.Layout())
        blocks[index].register_forward_pre_hook(attached.note_windows)


def _equip_torchvision_swin(model: Any, options: ARMOptions) -> None:
    blocks = [each for each in model.modules() if hasattr(each, "attn")]
    for index in options.block_indices(len(blocks), len(model.features[1])):
        _attach(blocks[index], "attn", options, attached.Layout())
        blocks[index].attn.register_forward_pre_hook(attached.note_shift)


def _attach(block: nn.Module, site: str, options: ARMOptions, layout: attached.Layout) -> None:
    like = next(each.weight for each in block.modules() if isinstance(each, nn.LayerNorm))
    layer: Any = block.get_submodule(site)
    override(layer, attached.FilteredOutput)
    layer.arm = ARM(len(like), options, "replicate", like.device, like.dtype).train(layer.training)
    layer.arm_layout = layout
    close_arm_on_load(block)


_VIT = partial(_equip_vit, embedding="embeddings.patch_embeddings.projection", site="attention")
_FAMILIES: dict[tuple[str, str], Equipper] = {
    ("transformers", "ViTModel"): partial(_VIT, prefix=1),
    ("transformers", "DeiTModel"): partial(_VIT, prefix=2),
    ("transformers", "Dinov2Model"): partial(_VIT, prefix=1),
    ("transformers", "Dinov2Backbone"): partial(_VIT, prefix=1),
    ("transformers", "SwinEncoder"): _equip_transformers_swin,
    ("torchvision", "SwinTransformer"): _equip_torchvision_swin,
    ("torchvision", "VisionTransformer"): partial(
        _equip_vit, embedding="conv_proj", site="self_attention", prefix=1
    ),
}
