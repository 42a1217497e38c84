"""`add_arm` for the models of every host."""

import importlib
from typing import Any

from torch import nn

from arm_plugin.models import attach


def add_arm(model: attach.Model, **options: Any) -> attach.Model:
    """Add a closed ARM to a transformer, in place. Outputs are unchanged until it is fine-tuned.

    Args:
        model: timm's ViT, DeiT, Swin or SwinV2, mmdet's or mmseg's Swin, mmseg's ViT, or a module
            that holds one, such as a detector.
        options: The `arm_*` arguments of our models.
    """
    modules = model.modules() if isinstance(model, nn.Module) else ()
    packages = {base.__module__.partition(".")[0] for m in modules for base in type(m).__mro__}
    if packages & {"mmdet", "mmseg"}:
        importlib.import_module("arm_plugin.openmmlab")
    return attach.add_arm(model, **options)
