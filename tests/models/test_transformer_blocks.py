"""Whole blocks, gate open, against the two algorithms of the ARM paper's appendix."""

import pytest
import torch
from timm.models.swin_transformer import SwinTransformerBlock, window_partition, window_reverse

from tests import reference
from tests.models.small import ours


def algorithm_1(block, x, prefix, grid):
    attention = block.attn(block.norm1(x))
    folded = attention[:, prefix:].unflatten(1, grid)
    attention[:, prefix:] = reference.arm(block.arm, folded).flatten(1, 2)
    x = x + attention
    return x + block.mlp(block.norm2(x))


def algorithm_2(block, x):
    _, height, width, channels = x.shape
    window, shift = block.window_size, block.shift_size
    shifted = block.norm1(x).roll((-shift[0], -shift[1]), (1, 2))
    shifted = torch.nn.functional.pad(shifted, (0, 0, 0, -width % 7, 0, -height % 7))
    windows = window_partition(shifted, window).flatten(1, 2)
    attention = block.attn(windows, mask=SwinTransformerBlock.get_attn_mask(block, shifted))
    merged = window_reverse(attention.view(-1, *window, channels), window, *shifted.shape[1:3])
    x = x + reference.arm(block.arm, merged[:, :height, :width]).roll(shift, (1, 2))
    return x + block.mlp(block.norm2(x))


@pytest.mark.parametrize("arm_filter", ["bank", "gaussian", "learned"])
@pytest.mark.parametrize(("family", "prefix"), [("deit", 1), ("distilled", 2)])
@pytest.mark.parametrize("grid", [(3, 3), (2, 8), (5, 1)])
@torch.no_grad()
def test_deit(arm_filter, family, prefix, grid):
    model = reference.randomise(ours(family, arm_filter=arm_filter)).double()
    images = torch.randn(2, 3, 16 * grid[0], 16 * grid[1] - 5).double()
    x = model._pos_embed(model.patch_embed(images))
    for index, block in enumerate(model.blocks):
        x = algorithm_1(block, x, prefix, grid) if index < 2 else block(x)
    torch.testing.assert_close(model.forward_features(images), model.norm(x))


@pytest.mark.parametrize("arm_filter", ["bank", "gaussian", "learned"])
@pytest.mark.parametrize("size", [(14, 21), (9, 16), (2, 3)])
@torch.no_grad()
def test_swin(arm_filter, size):
    model = reference.randomise(ours("swin", arm_filter=arm_filter)).double()
    x = torch.randn(2, *size, 16).double()
    assert [block.shift_size for block in model.layers[0].blocks] == [(0, 0), (3, 3)]
    for block in model.layers[0].blocks:
        torch.testing.assert_close(block(x), algorithm_2(block, x))


@pytest.mark.parametrize(
    ("family", "arm_blocks", "expected"),
    [
        ("swin", None, ["layers.0.blocks.0", "layers.0.blocks.1"]),
        ("swin", [5, 0], ["layers.0.blocks.0", "layers.2.blocks.1"]),
        ("deit", None, ["blocks.0", "blocks.1"]),
        ("deit", 3, ["blocks.0", "blocks.1", "blocks.2"]),
    ],
)
def test_placement(family, arm_blocks, expected):
    model = ours(family, arm_blocks=arm_blocks)
    assert [name for name, module in model.named_modules() if hasattr(module, "arm")] == expected


def test_a_deit_block_on_its_own_asks_for_a_grid_that_it_cannot_guess():
    block = ours("deit").blocks[0]
    x = torch.randn(1, 10, 24)
    torch.testing.assert_close(block(x), block(x, grid=(3, 3)))
    with pytest.raises(ValueError, match="grid="):
        block(x[:, :7])
