"""Functions of earlier releases that `load` has replaced, as thin calls of it."""

from typing import Any

import torch
from torch import Tensor

from arm_plugin.checkpoints.files import read_about
from arm_plugin.checkpoints.header import USUAL_TRANSFORM
from arm_plugin.inference import load
from arm_plugin.inference.predictor import Called


def load_classifier(name: str, pretrained: bool) -> tuple[Any, dict[str, Any]]:
    predictor = load(name, pretrained=pretrained)
    about = (
        read_about(name) if name.endswith((".safetensors", ".pth", ".pt", ".ckpt", ".bin")) else {}
    )
    transform = USUAL_TRANSFORM | about["transform"] if "transform" in about else {}
    trained = predictor.weights == "trained"
    return predictor.model.to(memory_format=torch.contiguous_format), about | dict(
        transform=transform, trained=trained, notes=predictor.notes
    )


class Predictor(Called):
    """OpenMMLab's models, from pictures to boxes or to label maps."""

    def __init__(self, config: Any, checkpoint: str | None, masks: bool = False) -> None:
        loaded = load(config, checkpoint)
        super().__init__(loaded.model, loaded.call)
        self.preprocessing, self.classes = loaded.preprocessing, loaded.given_classes
        self.limits = loaded.preprocessing.limits
        if not masks and hasattr(getattr(self.model, "roi_head", None), "mask_head"):
            self.model.roi_head.mask_head = None

    def forward(self, images: Tensor) -> Any:
        found = super().forward(self.preprocessing.normalise(images).contiguous())
        if isinstance(found, Tensor):
            return found.argmax(1)
        return [{key: each[key] for key in ("boxes", "scores", "labels")} for each in found]
