"""A checkpoint's header builds the model that was trained."""

import pytest
import timm
import torch

from arm_plugin import load
from arm_plugin.checkpoints.files import write_weights
from arm_plugin.checkpoints.header import architecture
from tests import reference

NARROW = dict(embed_dim=8, depths=(1, 1), num_heads=(1, 1))
SWIN_V2 = dict(NARROW, model_name="swinv2_tiny_window8_256", img_size=32, window_size=4)
ARGUMENTS = {
    "classes in the overlay": dict(
        SWIN_V2, pretrained_cfg_overlay=dict(file="private.pth", num_classes=5)
    ),
    "an argument that only sounds like a source": dict(SWIN_V2, pretrained_window_sizes=(2, 2)),
}


@pytest.mark.parametrize("case", ARGUMENTS)
def test_the_header_keeps_all_that_shapes_the_model(case, tmp_path):
    model = reference.randomise(timm.create_model(**ARGUMENTS[case])).eval()
    path, x = tmp_path / "last.safetensors", torch.randn(1, 3, 32, 32)
    write_weights(path, model.state_dict(), dict(model=architecture(ARGUMENTS[case])))
    assert b"private" not in path.read_bytes()
    torch.testing.assert_close(load(path).model(x), model(x))


@pytest.mark.parametrize("name", ["swin_t_aps", "swin_t_arm_aps", "deit_s_aps"])
@pytest.mark.parametrize("argument", [dict(blur=3), dict(padding_mode="zeros")], ids=str)
def test_transformers_refuse_the_arguments_of_resnets(name, argument):
    with pytest.raises(TypeError, match=next(iter(argument))):
        timm.create_model(name, **argument)
