"""Hooks for detectors and segmenters."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from timm.utils import unwrap_model

from arm_plugin.errors import CheckpointError
from arm_plugin.models import layouts


@HOOKS.register_module()
class CheckLoadFromHook(Hook):
    """mmengine would train on after a `load_from` file of which it could use nothing."""

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        weights = checkpoint.get("state_dict", checkpoint)
        parts = dict(unwrap_model(runner.model).named_children())
        if not any(key.removeprefix("module.").partition(".")[0] in parts for key in weights):
            raise CheckpointError(
                f"load_from needs a whole model, and this file seems to hold "
                f"{layouts.describe(weights)}. Name a backbone's weights in "
                "model.backbone.init_cfg.checkpoint."
            )
