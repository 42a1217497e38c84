"""Classifiers, detectors and segmenters of Hugging Face's transformers, without remote code."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from arm_plugin.data.views import Scene
from arm_plugin.errors import CheckpointError, UsageError, first_line, some_of
from arm_plugin.inference.predictor import Predictor
from arm_plugin.inference.preprocessing import Preprocessing

# A part of the name of a model's class, its task, and the class that builds it.
_HEADS = {
    "ForImageClassification": ("classification", "AutoModelForImageClassification"),
    "ForObjectDetection": ("detection", "AutoModelForObjectDetection"),
    "ForSemanticSegmentation": ("segmentation", "AutoModelForSemanticSegmentation"),
    "ForUniversalSegmentation": ("segmentation", "AutoModelForUniversalSegmentation"),
    "MaskFormerForInstanceSegmentation": ("segmentation", "AutoModelForUniversalSegmentation"),
}
# A config could otherwise name an attention kernel on the hub, which is code.
_NO_CODE: dict[str, Any] = dict(trust_remote_code=False, attn_implementation="eager")
_SENDS_ELSEWHERE = (
    "auto_map",
    "attn_implementation",
    "experts_implementation",
    "quantization_config",
)


def head_of(class_name: str) -> str | None:
    return next((head for head in _HEADS if head in class_name), None)


def from_hub(place: str, config: dict[str, Any], pretrained: bool) -> Predictor:
    names = config.get("architectures") or []
    if not (head := next(filter(None, map(head_of, names)), None)):
        raise UsageError(
            f"{place} holds a {' or '.join(names) or 'model'}, which has no head that classifies, "
            "detects or segments."
        )
    name, _, revision = place.partition("@")
    folder = Path(place).expanduser()
    where: dict[str, Any] = {} if folder.is_dir() else dict(revision=revision or "main")
    name = str(folder) if folder.is_dir() else name
    maker = getattr(transformers, _HEADS[head][1])
    try:
        with _quiet():
            if pretrained:
                model, loaded = maker.from_pretrained(
                    name, output_loading_info=True, **where, **_NO_CODE
                )
            else:
                model, loaded = _untrained(head, config), dict(missing_keys=[])
    except ImportError:
        raise
    except Exception as error:  # transformers and the hub's client have many error types
        hint = " It needs code of its own, which is never run." * ("auto_map" in config)
        raise CheckpointError(f"Cannot load {place} ({first_line(error)}).{hint}") from error
    if missing := [key for key in loaded["missing_keys"] if "num_batches_tracked" not in key]:
        raise CheckpointError(f"{place} has no weights for {some_of(missing)}.")
    predictor = from_module(model.float().eval(), _read_processor(name, **where))
    predictor.name, predictor.weights = place, "trained" if pretrained else "untrained"
    return predictor


def build(origin: Mapping[str, Any]) -> Predictor:
    processor = None
    with _quiet():
        model = _untrained(origin["head"], origin["config"])
        kind = getattr(transformers, str(origin.get("processor")), None)
        if isinstance(kind, type) and issubclass(kind, transformers.ImageProcessingMixin):
            processor = kind()
    return from_module(model.eval(), processor)


def from_module(model: Any, processor: Any = None) -> Predictor:
    head, config = str(head_of(type(model).__name__)), model.config
    task, call = _HEADS[head][0], _logits
    if processor is None and config.name_or_path:
        processor = _read_processor(config.name_or_path)
    if task == "detection":
        if not hasattr(processor, "post_process_object_detection"):
            raise UsageError(f"{type(model).__name__} needs its image processor, to decode boxes.")
        call = partial(_boxes, processor)
    origin = dict(
        host="transformers",
        head=head,
        config=_plain(config.to_dict()),
        processor=processor and type(processor).__name__,
    )
    names = {int(index): name for index, name in config.id2label.items()}
    classes = [names.get(index, str(index)) for index in range(max(names) + 1)]
    predictor = Predictor(
        model, type(model).__name__, call=call, task=task, classes=classes, origin=origin
    )
    if processor is None:
        side, channels = (getattr(config, key, None) for key in ("image_size", "num_channels"))
        predictor.preprocessing = Preprocessing(size=side, channels=channels)
        predictor.is_assumed = True
    else:
        predictor.preprocessing = _preprocessing(processor, task)
        _compare(predictor, processor)
    return predictor


def _logits(model: Any, images: Tensor) -> Tensor:
    output = model(pixel_values=images, return_dict=True)
    if "masks_queries_logits" not in output:
        return output.logits
    classes = output.class_queries_logits.softmax(-1)[..., :-1]  # the last is "no object"
    return torch.einsum("bqc,bqhw->bchw", classes, output.masks_queries_logits.sigmoid())


def _boxes(processor: Any, model: Any, images: Tensor) -> Any:
    sizes = [tuple(images.shape[2:])] * len(images)
    output = model(pixel_values=images, return_dict=True)
    return processor.post_process_object_detection(output, threshold=0.0, target_sizes=sizes)


def _untrained(head: str, config: Mapping[str, Any]) -> Any:
    built = transformers.AutoConfig.for_model(**_plain(config))
    return getattr(transformers, _HEADS[head][1]).from_config(built, **_NO_CODE)


def _plain(config: Any) -> Any:
    """Without what would make transformers fetch anything."""
    if not isinstance(config, Mapping):
        return config
    return {
        key: False if key == "use_pretrained_backbone" else _plain(value)
        for key, value in config.items()
        if not str(key).startswith("_") and key not in _SENDS_ELSEWHERE
    }


def _read_processor(name: str, **where: Any) -> Any:
    try:
        with _quiet():
            return transformers.AutoImageProcessor.from_pretrained(
                name, trust_remote_code=False, **where
            )
    except (OSError, ValueError):  # there is none, which the notes will say
        return None


def _processed(processor: Any, image: Image.Image) -> Tensor:
    return processor(images=image, return_tensors="pt")["pixel_values"][0].float()


def _preprocessing(processor: Any, task: str) -> Preprocessing:
    """Each processor spells its scaling and channel order otherwise, so they are measured."""
    black, white, red = (
        _processed(processor, Image.new("RGB", (64, 64), colour))
        for colour in ("black", "white", "red")
    )
    shape = tuple(black.shape[1:])
    black, white, red = (
        each[:, shape[0] // 2, shape[1] // 2].double() for each in (black, white, red)
    )
    settings = processor.to_dict()
    resized = {key: side for key, side in dict(settings.get("size") or {}).items() if side}
    side: Any = resized.get("shortest_edge") or resized.get("height")
    cutting: dict[str, Any] = dict(size=shape, crop_pct=1.0, crop_mode="squash")
    if not settings.get("do_resize", True):
        cutting = {}
    elif "shortest_edge" in resized and task != "classification":
        longest = resized.get("longest_edge", 4 * side)
        cutting = dict(limits=(longest, side), multiple=settings.get("size_divisor") or 1)
    elif settings.get("crop_pct") and shape[0] < 384:  # ConvNeXt's rule
        cutting = dict(size=shape, crop_pct=settings["crop_pct"])
    elif settings.get("do_center_crop") and side:
        mode = "center" if "shortest_edge" in resized else "squash"
        cutting = dict(size=shape, crop_pct=min(shape[0] / (side + 1e-6), 1), crop_mode=mode)
    resample = settings.get("resample")
    return Preprocessing(
        mean=tuple((-black / (white - black)).round(decimals=6).tolist()),
        std=tuple((1 / (white - black)).round(decimals=6).tolist()),
        bgr=bool(red[-1] > black[-1] + 1e-3 and len(red) == 3),
        interpolation=Image.Resampling(2 if resample is None else int(resample)).name.lower(),
        channels=len(black),
        **cutting,
    )


def _compare(predictor: Predictor, processor: Any) -> None:
    rows, columns = np.mgrid[:300, :400]
    ramps = np.dstack([rows * 0.85, columns * 0.63, (rows + columns) * 0.36]).astype(np.uint8)
    image, settings = Image.fromarray(ramps), predictor.preprocessing
    ours = predictor.view(Scene(image, settings.framing(predictor.task), 0))
    ours, theirs = settings.normalise(ours[None]), _processed(processor, image)[None]
    ours = torch.nn.functional.interpolate(ours, theirs.shape[2:], mode="bilinear")
    if ours.shape != theirs.shape or (ours - theirs).abs().mean() > 0.02 * theirs.std():
        predictor.note(f"{type(processor).__name__} frames pictures otherwise than they are here.")


@contextmanager
def _quiet() -> Iterator[None]:
    logging = transformers.utils.logging
    level, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bar:
            logging.enable_progress_bar()
