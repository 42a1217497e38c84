"""Adds ARM to the blocks of a transformer, whichever host built them."""

from collections.abc import Sequence

from torch import nn

from arm_plugin.layers.arm import ARM, ARMOptions
from arm_plugin.models.building import extend


def attach_arm(
    blocks: Sequence[nn.Module],
    block_class: type[nn.Module],
    options: ARMOptions,
    default_count: int,
) -> None:
    """Give the chosen blocks an `arm`, and the subclass that calls it."""
    for index in options.block_indices(len(blocks), default_count):
        block = blocks[index]
        # Every host's attention ends in a Linear that projects to the block's width.
        projection = [
            layer for layer in block.get_submodule("attn").modules() if isinstance(layer, nn.Linear)
        ][-1]
        like = projection.weight
        arm = ARM(projection.out_features, options, device=like.device, dtype=like.dtype)
        extend(block, block_class).add_module("arm", arm.train(block.training))


def modulation_names(model: nn.Module) -> set[str]:
    """ARM's gates and scales, which weight decay must leave alone."""
    names = (name for name, _ in model.named_parameters())
    return {name for name in names if name.endswith((".arm.gate", ".arm.scale"))}
