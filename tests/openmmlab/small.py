"""The backbones and configs at reduced width and image size."""

import importlib

import timm
import torch
from mmengine.config import ConfigDict
from mmengine.registry import DefaultScope

from arm_plugin.training.config import load_config, sections

STOCK = {"SwinARM": "SwinTransformer", "DeiTARM": "VisionTransformer", "ResNetAPS": "ResNet"}
SIZES = {
    "SwinARM": dict(embed_dims=8, depths=(2, 2, 2, 2), num_heads=(1, 2, 2, 4)),
    "DeiTARM": dict(
        embed_dims=16,
        num_layers=4,
        num_heads=2,
        img_size=64,
        out_indices=(0, 1, 2, 3),
        patch_bias=True,
        norm_cfg=dict(type="LN", eps=1e-6),
    ),
    "ResNetAPS": dict(depth=50, base_channels=4, stem_channels=4),
}
IN_TIMM = {
    "SwinARM": (
        "swin_t_arm",
        "swin_tiny_patch4_window7_224",
        dict(embed_dim=8, depths=(2, 2, 2, 2), num_heads=(1, 2, 2, 4), always_partition=True),
    ),
    "DeiTARM": (
        "deit_t_arm",
        "deit_tiny_patch16_224",
        dict(embed_dim=16, depth=4, num_heads=2, img_size=64),
    ),
}
ARM_BACKBONES = [("mmdet", "SwinARM"), ("mmseg", "SwinARM"), ("mmseg", "DeiTARM")]
BACKBONES = [*ARM_BACKBONES, ("mmdet", "ResNetAPS"), ("mmseg", "ResNetAPS")]


def build(host, kind, stock=False, **arguments):
    registry = importlib.import_module(f"{host}.registry").MODELS
    settings = ConfigDict(type=STOCK[kind] if stock else kind, **SIZES[kind] | arguments)
    with DefaultScope.overwrite_default_scope(host):
        backbone = registry.build(settings)
    backbone.eval()  # the hosts' eval() returns None
    return backbone


def build_timm(kind, stock=False, **arguments):
    *names, size = IN_TIMM[kind]
    return timm.create_model(names[stock], **size | arguments).eval()


@torch.no_grad()
def trained(model):
    """Give every weight a value of its own, so that none can be lost or swapped unseen."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and not name.endswith((".bank", "attn_mask")):
            tensor += 0.1 * torch.randn_like(tensor)
    return model


def pretrained(path, **settings):
    return dict(init_cfg=dict(type="Pretrained", checkpoint=str(path), **settings))


def narrowed(name, root=None, width=8, side=64):
    """A shipped config that takes a step in a fraction of a second, from random weights."""
    config = load_config(name, [], root and str(root))
    backbone = config.model.backbone
    kind = {stock: ours for ours, stock in STOCK.items()}.get(backbone.type, backbone.type)
    backbone.update(SIZES[kind], init_cfg=None)
    channels = [width << stage for stage in range(4)]
    if kind == "SwinARM":
        backbone.embed_dims = width
    elif kind == "DeiTARM":
        channels = [16] * 4
    else:
        backbone.update(base_channels=width // 4, frozen_stages=-1, norm_eval=False)
    for part in sections({key: value for key, value in config.model.items() if key != "backbone"}):
        for key, value in list(part.items()):
            if key.endswith("channels"):
                part[key] = channels if isinstance(value, list) else 2 * width
            elif key in ("num", "nms_pre", "max_per_img"):
                part[key] = 16
    if "auxiliary_head" in config.model:
        head = config.model.auxiliary_head
        head.in_channels = channels[head.in_index]
        config.model.data_preprocessor.size = (side, side)
        config.train_cfg.update(max_iters=2, val_interval=2)
        config.default_hooks.checkpoint.interval = 2
    else:
        config.train_cfg.max_epochs = 1
        config.model.test_cfg.rcnn.score_thr = 0.0

    def shrink(size):
        return tuple(max(pixels * side // 512, 1) for pixels in size)

    for part in sections(config):
        if "num_workers" in part:
            part.update(num_workers=0, persistent_workers=False)
        if part.get("type") in ("Resize", "RandomResize"):
            part.scale = shrink(part.scale)
        elif part.get("type") == "RandomChoiceResize":
            part.scales = [shrink(scale) for scale in part.scales]
        elif part.get("type") == "RandomCrop":
            part.crop_size = shrink(part.crop_size)
    config.default_hooks.logger.interval = 1
    config.randomness = dict(seed=0)
    return config
