"""Turns a user's way of naming a model into a `Subject`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_data_config
from torch import nn

from arm_plugin.auditing.settings import Settings
from arm_plugin.auditing.subject import Subject
from arm_plugin.catalog import config_names
from arm_plugin.data.scene import Framing
from arm_plugin.errors import UsageError
from arm_plugin.layers.lock import GridLock
from arm_plugin.models.naming import CHECKPOINT_SUFFIXES, load_classifier, rebuild
from arm_plugin.models.weights import read_about, read_weights


def is_config(name: str) -> bool:
    folders = {f"{each.partition('/')[0]}/" for each in config_names()}
    is_named = name.removeprefix("configs/").startswith(tuple(folders))
    return name.endswith(".py") or (is_named and not name.endswith(CHECKPOINT_SUFFIXES))


def load_subjects(models: Any, settings: Settings) -> list[Subject]:
    if isinstance(models, Mapping):
        named = list(models.items())
    else:
        named = [(None, model) for model in (models if isinstance(models, list) else [models])]
    if not named:
        raise UsageError("There is no model to audit.")
    subjects: list[Subject] = []
    for name, model in named:
        with torch.random.fork_rng(devices=[]):  # a model without weights is then repeatable
            torch.default_generator.manual_seed(settings.seed)
            subject = _load(model, settings)
        subject.name = str(name or subject.name)
        if any(other.name == subject.name for other in subjects):
            subject.name += f" ({len(subjects) + 1})"
        subject.classes = settings.classes or subject.classes
        # A plain function cannot be moved, so it gets a GPU's tensors only on request.
        inner = subject.model.model if isinstance(subject.model, GridLock) else subject.model
        uses_gpu = isinstance(inner, nn.Module) and torch.cuda.is_available()
        subject.device = str(settings.device or ("cuda" if uses_gpu else "cpu"))
        subjects.append(subject)
    return subjects


def _load(model: Any, settings: Settings) -> Subject:
    if isinstance(model, tuple) and len(model) == 2 and is_config(str(model[0])):
        return _from_config(str(model[0]), str(model[1]), settings)
    if isinstance(model, str | Path):
        name = str(model)
        if is_config(name):
            return _from_config(name, None, settings)
        return _classifier(name, *load_classifier(name, settings.pretrained), settings)
    if isinstance(model, GridLock):
        subject = _load(model.model, settings)
        subject.name, subject.model = f"{subject.name} (locked)", model
        return subject
    if timm_config := getattr(model, "pretrained_cfg", None):
        return _timm_subject(timm_config["architecture"], model, {}, settings)
    if not callable(model):
        raise UsageError(
            f"{model!r} is no model. Give a timm name, a checkpoint, a (config, checkpoint) tuple "
            "or a callable, and a list or a dict for several."
        )
    return Subject(getattr(model, "__name__", type(model).__name__), model)


def _from_config(name: str, checkpoint: str | None, settings: Settings) -> Subject:
    from arm_plugin.training.config import import_modules, load_config

    config = load_config(name, [])
    title = name if checkpoint is None else f"{name} ({checkpoint})"
    if config.get("default_scope") not in ("mmdet", "mmseg"):
        if config.get("model", {}).get("type") != "TimmClassifier":
            raise UsageError(f"{name} is a config of neither arm-plugin, mmdet nor mmseg.")
        about = dict(
            model=config.model.backbone, transform=config.test_dataloader.dataset.transform
        )
        if checkpoint is None:
            return _classifier(title, *rebuild(title, about, None), settings)
        weights = read_weights(checkpoint)
        about = read_about(checkpoint) | about
        return _classifier(title, *rebuild(title, about, weights), settings)

    import_modules(config)
    from arm_plugin.openmmlab.predictor import Predictor

    model = Predictor(config, checkpoint)
    subject = Subject(title, model, classes=model.classes)
    subject.weights = "untrained" if checkpoint is None else "trained"
    if model.limits and settings.size is None:
        subject.framing = Framing(limits=model.limits, interpolation="bilinear")
    return subject


def _classifier(name: str, model: Any, about: dict[str, Any], settings: Settings) -> Subject:
    model.to(memory_format=torch.channels_last)
    subject = _timm_subject(name, model, about["transform"], settings)
    subject.classes = about.get("classes") or subject.classes
    subject.weights = "trained" if about["trained"] else "untrained"
    subject.notes = about["notes"]
    return subject


def _timm_subject(name: str, model: Any, transform: dict[str, Any], settings: Settings) -> Subject:
    config = resolve_data_config(model=model) | transform
    size = settings.size or config["input_size"]
    framing = Framing(
        size=(size, size) if isinstance(size, int) else (size[-2], size[-1]),
        crop_pct=config["crop_pct"],
        squash=config["crop_mode"] == "squash",
        interpolation=config["interpolation"],
    )
    subset = infer_imagenet_subset(model)
    classes = model.pretrained_cfg.get("label_names") or (
        subset and ImageNetInfo(subset).label_names()
    )
    return Subject(name, model, framing, (config["mean"], config["std"]), classes or None)
