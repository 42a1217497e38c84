import pytest
import torch
from mmdet.apis import init_detector
from mmseg.apis import init_model

from arm_plugin import load, save, steady
from arm_plugin.training.config import sections
from tests.openmmlab.small import narrowed, trained


@pytest.mark.filterwarnings("ignore:Only .* set aside", "ignore:The result")
@pytest.mark.parametrize("name", ["coco/mask-rcnn_swin-t_fpn_ms-1x", "ade20k/upernet_r50"])
def test_only_the_backbone_is_tuned_and_the_file_opens_alone(name, roots, tmp_path):
    config = narrowed(name, roots[name.partition("/")[0]])
    for part in sections([config.test_dataloader, config.test_pipeline]):
        if "scale" in part:
            part.scale = (96, 64)
    host = trained((init_detector if name.startswith("coco") else init_model)(config, device="cpu"))
    pictures = torch.rand(3, 3, 64, 96, generator=torch.Generator().manual_seed(0))
    result = steady(load(host), pictures, steps=1, progress=False)
    tuned = result.model.state_dict()
    changed = {key for key, value in host.state_dict().items() if not value.equal(tuned[key])}
    assert {key.partition(".")[0] for key in changed} == {"backbone"}
    save(result, tmp_path / "a.safetensors")
    torch.testing.assert_close(load(tmp_path / "a.safetensors")(pictures), result(pictures))
