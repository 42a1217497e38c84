"""A detector or segmenter as a module from RGB tensors to boxes or label maps."""

import importlib
from typing import Any

import torch
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from torch import Tensor, nn

from arm_plugin.checkpoints.files import read_weights
from arm_plugin.checkpoints.fit import load_exactly
from arm_plugin.training.config import sections


class Predictor(nn.Module):
    """Takes (B, 3, H, W) from 0 to 1, already resized. `limits` are the config's test size."""

    def __init__(self, config: Config, checkpoint: str | None, masks: bool = False) -> None:
        super().__init__()
        self.host = config.default_scope
        registry = importlib.import_module(f"{self.host}.registry")
        structures = importlib.import_module(f"{self.host}.structures")
        self.sample_class = getattr(structures, f"{self.host[2:].title()}DataSample")
        with DefaultScope.overwrite_default_scope(self.host):
            self.model = revert_sync_batchnorm(registry.MODELS.build(config.model))
        if checkpoint is not None:
            load_exactly(self.model, read_weights(checkpoint), checkpoint)
        if not masks and hasattr(getattr(self.model, "roi_head", None), "mask_head"):
            self.model.roi_head.mask_head = None  # only boxes are measured

        parts = list(sections(config.get("test_dataloader")))
        scales = [
            part["scale"] for part in parts if "Resize" in str(part.get("type")) and "scale" in part
        ]
        self.limits = (max(scales[0]), min(scales[0])) if scales else None
        self.classes = None
        for dataset in (part for part in parts if "pipeline" in part and "type" in part):
            usual = getattr(registry.DATASETS.get(dataset["type"]), "METAINFO", {})
            self.classes = (dataset.get("metainfo") or usual).get("classes")

    def _apply(self, *args: Any, **kwargs: Any) -> "Predictor":
        """Moving a parent calls no child's `to`, and only mmengine's tells the preprocessor."""
        super()._apply(*args, **kwargs)
        self.model.to(next(self.parameters()).device)
        return self

    def _sample(self, size: tuple[int, ...]) -> Any:
        sizes = dict.fromkeys(("img_shape", "ori_shape", "batch_input_shape"), size)
        return self.sample_class(metainfo=dict(sizes, scale_factor=(1.0, 1.0)))

    def raw_outputs(self, channels: int, size: tuple[int, int]) -> Any:
        """Every layer that inference runs, once. Only a detector needs values, for its boxes."""
        self.model.eval()
        if self.host == "mmseg":
            inputs = torch.empty(1, channels, *size, device="meta")
            return self.model.to("meta")(inputs, [self._sample(size)], mode="tensor")
        # Not no_grad, under which older counters fail. This keeps no activations either.
        self.model.requires_grad_(False)
        inputs = torch.randn(1, channels, *size, generator=torch.Generator().manual_seed(0))
        return self.model(inputs, [self._sample(size)], mode="tensor")

    def forward(self, images: Tensor) -> Any:
        samples = [self._sample(tuple(images.shape[2:])) for _ in images]
        as_loaded = list(images.flip(1).contiguous() * 255)  # the hosts load files as BGR
        results = self.model.test_step(dict(inputs=as_loaded, data_samples=samples))
        if self.host == "mmseg":
            return torch.cat([result.pred_sem_seg.data for result in results]).long()
        found = [result.pred_instances for result in results]
        return [dict(boxes=each.bboxes, scores=each.scores, labels=each.labels) for each in found]
