import logging

import pytest
import timm
import torch
from PIL import Image
from timm.data import create_transform

import arm_plugin
from tests import reference
from tests.models.small import host, ours
from tests.reference import awake

FAMILIES = ["swin_aps", "swin_arm_aps", "deit_aps"]
NAMES = ["swin_t_aps", "swin_t_arm_aps", "deit_s_aps"]


@torch.no_grad()
def largest_changes(model, x, shifts):
    logits = model(x)
    changes = [(model(x.roll(shift, (2, 3))) - logits).abs().amax(1) for shift in shifts]
    return torch.stack(changes).amax(0)


def small(family, side):
    if family == "deit_aps":
        return dict(img_size=side, patch_size=4, depth=2)
    return dict(img_size=side, patch_size=2, window_size=4, depths=(2, 2, 2), num_heads=(1, 2, 2))


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_every_shift_of_a_small_picture(family):
    model, x = awake(ours(family, **small(family, 24))), torch.randn(3, 24, 24)
    logits = model(torch.stack([x.roll(divmod(index, 24), (1, 2)) for index in range(24 * 24)]))
    assert (logits - logits[0]).abs().max() < 1e-4
    assert (model(x.flip(1)[None]) - logits[0]).abs().max() > 1e-2


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("prepare", [awake, torch.nn.Module.eval], ids=["trained", "fresh"])
@pytest.mark.parametrize("side", [32, 224])
def test_ties_are_settled_by_content(family, prepare, side):
    model = prepare(ours(family, **small(family, side) if side == 32 else {}))
    pictures = reference.tie_images(side)
    # Twins a whole number of strides apart stay equal through the patches and the merges.
    twins = pictures["twins on the grid"] = torch.zeros(3, side, side)
    apart = 8 if side == 32 else 64
    twins[:, 3:6, 4:7] = twins[:, 3 + apart : 6 + apart, 4:7] = torch.randn(3, 3, 3)
    shifts = [(0, 1), (3, 2), (8, 20), (side - 5, side // 2 + 1)]
    changes = largest_changes(model, torch.stack(list(pictures.values())), shifts)
    assert [name for name, change in zip(pictures, changes, strict=True) if change > 1e-4] == []


@pytest.mark.parametrize("family", FAMILIES)
def test_sizes_that_hold_no_whole_number_of_windows(family):
    x = torch.randn(2, 3, 96, 160)
    assert largest_changes(awake(ours(family)), x, [(1, 0), (37, 101)]).max() < 1e-4


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_full_models_on_photographs(name, real_data):
    files = sorted((real_data / "imagenet").glob("*/*.JPEG"))[::180]
    x = torch.stack([create_transform(224)(Image.open(file).convert("RGB")) for file in files])
    model = awake(timm.create_model(name).eval())
    assert largest_changes(model, x, [(1, 2), (13, 190), (101, 28)]).max() < 1e-4


@pytest.mark.parametrize("family", ["swin", "deit"])
def test_stock_models_fail_the_same_check(family):
    assert largest_changes(awake(host(family)), torch.randn(1, 3, 224, 224), [(1, 2)]) > 1e-2


@torch.no_grad()
def test_swin_is_timms_without_masks_on_the_grids_that_it_chose():
    stock, model = awake(host("swin")), ours("swin_aps")
    model.load_state_dict(stock.state_dict())
    x = torch.randn(1, 3, 224, 224)

    def at_best_phase(maps, stride):
        rows, columns = reference.best_phase(maps[0], stride, "l2")
        return maps.roll((-rows, -columns), (2, 3))

    maps = stock.patch_embed(at_best_phase(x, 4))
    for index, stage in enumerate(stock.layers):
        if index:
            maps = stage.downsample(at_best_phase(maps.movedim(3, 1), 2).movedim(1, 3))
        rows, columns = reference.best_window(maps[0].movedim(2, 0), (7, 7))
        for block in stage.blocks:
            block.attn_mask = None
        maps = stage.blocks(maps.roll((-rows, -columns), (1, 2))).roll((rows, columns), (1, 2))
    torch.testing.assert_close(model.forward_features(x), stock.norm(maps), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_stock_swin_weights_close_arm():
    weights, x = awake(host("swin")).state_dict(), torch.randn(1, 3, 64, 64)
    models = ours("swin_aps"), ours("swin_arm_aps")
    for model in models:
        model.load_state_dict(weights)
    torch.testing.assert_close(models[0](x), models[1](x))


@pytest.mark.parametrize("pretrained", [False, True])
@torch.no_grad()
def test_stock_deit_weights_load_without_their_table(pretrained, caplog, tmp_path):
    stock, x = awake(host("deit")), torch.randn(1, 3, 224, 224)
    torch.save(stock.state_dict(), tmp_path / "deit.pth")
    with caplog.at_level(logging.WARNING):
        if pretrained:
            overlay = dict(file=str(tmp_path / "deit.pth"))
            model = ours("deit_aps", pretrained=True, pretrained_cfg_overlay=overlay)
        else:
            model = ours("deit_aps", checkpoint_path=str(tmp_path / "deit.pth"))
    assert "needs fine-tuning" in caplog.text
    stock.pos_embed[:, 1:] = 0
    rows, columns = reference.best_phase(x[0], 16, "l2")
    expected = stock(x.roll((-rows, -columns), (2, 3)))
    torch.testing.assert_close(model(x), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_deit_knows_how_its_patches_are_arranged():
    model, x = awake(ours("deit_aps")), torch.randn(1, 3, 64, 64)
    x[:, :, ::16, ::16] *= 10  # the same phase for both
    swapped = torch.cat([x[..., 16:32], x[..., :16], x[..., 32:]], 3)
    assert (model(x) - model(swapped)).abs().max() > 1e-3


@pytest.mark.parametrize("family", ["swin_aps", "deit_aps"])
def test_add_arm_keeps_them_invariant(family):
    model = awake(arm_plugin.add_arm(ours(family)))
    assert largest_changes(model, torch.randn(2, 3, 64, 96), [(1, 2), (37, 70)]).max() < 1e-4


def test_a_size_that_cannot_be_exact_is_pointed_out(caplog):
    with caplog.at_level(logging.WARNING):
        ours("swin_aps", img_size=100)
    assert "no multiple of the total stride, 32" in caplog.text


@pytest.mark.parametrize("family", FAMILIES)
def test_another_patch_size_keeps_them_invariant(family):
    model = awake(ours(family))
    model.set_input_size(img_size=(128, 128), patch_size=(8, 8))
    assert largest_changes(model, torch.randn(2, 3, 128, 128), [(1, 2), (37, 70)]).max() < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_no_choice_hangs_on_a_rounding_error(family):
    model, x = awake(ours(family)), torch.randn(4, 3, 224, 224)
    torch.testing.assert_close(model(x + 1e-6 * torch.randn_like(x)), model(x), atol=1e-3, rtol=0)
