"""Turns a user's way of naming a model into a `Subject`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from timm.data import resolve_data_config
from torch import nn

from arm_plugin.auditing.settings import Settings
from arm_plugin.auditing.subject import Subject
from arm_plugin.catalog import is_config
from arm_plugin.checkpoints.agreement import trained_backbone, trained_classes, transform_notes
from arm_plugin.checkpoints.files import read_about, read_weights
from arm_plugin.data.views import Framing
from arm_plugin.errors import UsageError
from arm_plugin.inference.timm_models import load_classifier, rebuild, timm_classes
from arm_plugin.layers.lock import GridLock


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


def model_files(models: Any) -> Iterator[str | Path]:
    """The configs and checkpoints among what `load_subjects` takes."""
    if isinstance(models, Mapping | list | tuple):
        for each in models.values() if isinstance(models, Mapping) else models:
            yield from model_files(each)
    elif isinstance(models, str | Path) and is_config(str(models)):
        from arm_plugin.training.config import config_files, load_config

        yield from config_files(load_config(str(models), []))
    elif isinstance(models, str | Path):
        yield models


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
    weights = None if checkpoint is None else read_weights(checkpoint)
    stored = {} if checkpoint is None else read_about(checkpoint)
    notes: list[str] = []
    if "backbone" in config.get("model", {}):
        config.model.backbone, notes = trained_backbone(config.model.backbone, stored, "It")
    if config.get("default_scope") not in ("mmdet", "mmseg"):
        if config.get("model", {}).get("type") != "TimmClassifier":
            raise UsageError(f"{name} is a config of neither arm-plugin, mmdet nor mmseg.")
        transform = config.test_dataloader.dataset.transform
        about = stored | dict(model=config.model.backbone, transform=transform)
        subject = _classifier(title, *rebuild(title, about, weights), settings)
        subject.notes += notes + transform_notes(transform, stored.get("transform"), "It")
        return subject

    import_modules(config)
    from arm_plugin.openmmlab.predictor import Predictor

    model = Predictor(config, checkpoint)
    classes, renamed = trained_classes(model.classes, stored.get("classes"), str(checkpoint))
    subject = Subject(title, model, classes=classes, notes=notes + renamed)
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
    return Subject(name, model, framing, (config["mean"], config["std"]), timm_classes(model))
