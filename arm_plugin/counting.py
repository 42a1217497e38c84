"""Parameters and arithmetic of a model, beside those of the host's model that it extends."""

import copy
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from timm.data import resolve_data_config
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from arm_plugin.catalog import is_config
from arm_plugin.checkpoints.agreement import OUR_OPTIONS
from arm_plugin.checkpoints.header import architecture
from arm_plugin.errors import UsageError, check_integer
from arm_plugin.inference.timm_models import load_classifier, rebuild
from arm_plugin.layers.arm import BankFilter

_SIZES = dict(t="tiny", s="small", b="base")
_HOST_BACKBONES = dict(SwinARM="SwinTransformer", DeiTARM="VisionTransformer", ResNetAPS="ResNet")


class Cost(NamedTuple):
    parameters: int
    flops: int  # two for each multiply-add, as torch counts them


class Comparison(NamedTuple):
    size: tuple[int, int]
    names: list[str]  # ours, and then the host's if there is one
    parts: dict[str, list[Cost]]  # for each of the names


def count(model: nn.Module, run: Callable[[], Any]) -> Cost:
    """torch counts convolutions and matrix products. The bank's filter is neither, and is added."""
    filtering = []

    def add(layer: BankFilter, inputs: Any, output: Tensor) -> None:
        filtering.append(2 * layer.size**2 * output.numel())

    with ExitStack() as stack:
        for layer in (each for each in model.modules() if isinstance(each, BankFilter)):
            stack.enter_context(layer.register_forward_hook(add))
        counter = stack.enter_context(FlopCounterMode(display=False))
        run()
    parameters = sum(each.numel() for each in model.parameters())
    return Cost(parameters, counter.get_total_flops() + sum(filtering))


def _count_shapes_alone(model: nn.Module, channels: int, size: tuple[int, int]) -> Cost:
    """On meta nothing is computed, and attention falls back to products that the counter knows."""
    model.to("meta").eval()
    try:
        return count(model, lambda: model(torch.empty(1, channels, *size, device="meta")))
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"The model does not take {size[0]}×{size[1]} px: {error}") from error


def compare(name: str, options: list[str], size: tuple[int, int] | None = None) -> Comparison:
    """`name` is a timm name, a checkpoint from `arm-plugin train`, or a config with `options`."""
    for side in size or ():
        check_integer("size", side, 8, 4096)
    if not is_config(name):
        if options:
            raise UsageError(f"--cfg-options needs a config, and {name} is none.")
        model, about = load_classifier(name, pretrained=False)
        return _classifiers(model, about.get("model", dict(model_name=name)), about, size)

    from arm_plugin.training.config import import_modules, load_config

    config = load_config(name, options)
    import_modules(config)
    if config.get("default_scope") in ("mmdet", "mmseg"):
        return _dense_models(config, size)
    if config.get("model", {}).get("type") != "TimmClassifier":
        raise UsageError(f"{name} is a config of neither arm-plugin, mmdet nor mmseg.")
    about = dict(model=config.model.backbone, transform=config.test_dataloader.dataset.transform)
    try:
        return _classifiers(rebuild(name, about, None)[0], about["model"], about, size)
    except (TypeError, RuntimeError) as error:
        raise UsageError(f"model.backbone: {error}") from error


def _classifiers(
    model: Any, arguments: dict[str, Any], about: dict[str, Any], size: tuple[int, int] | None
) -> Comparison:
    sides = (resolve_data_config(model=model) | about["transform"])["input_size"]
    size = size or ((sides, sides) if isinstance(sides, int) else (sides[-2], sides[-1]))
    channels = next((m.in_channels for m in model.modules() if isinstance(m, nn.Conv2d)), 3)
    models = [(arguments["model_name"], model)]
    if host := _host_arguments(architecture(arguments), model.num_classes):
        models.append((host["model_name"], rebuild("The host", dict(model=host), None)[0]))
    costs = [_count_shapes_alone(each, channels, size) for _, each in models]
    return Comparison(size, [name for name, _ in models], {"": costs})


def _host_arguments(ours: dict[str, Any], classes: int) -> dict[str, Any]:
    """Empty for a model that is the host's own."""
    name, _, tag = ours["model_name"].partition(".")
    host = {k: v for k, v in ours.items() if k not in (*OUR_OPTIONS, "add_arm", "add_aps")}
    conversions = [ours.get("add_arm"), ours.get("add_aps")]
    if parts := re.fullmatch(r"(swin|deit)_([tsb])(_arm|_aps)+", name):
        distilled = "_distilled" * bool(host.pop("distilled", tag.startswith("distilled")))
        patches = "patch4_window7" if parts[1] == "swin" else "patch16"
        name = f"{parts[1]}_{_SIZES[parts[2]]}{distilled}_{patches}_224"
        # Ours take any size as they are built, and the host's must be told to.
        if parts[1] == "swin":
            host["strict_img_size"] = False
        else:
            host |= dict(dynamic_img_size=True, dynamic_img_pad=True)
    elif name.startswith("resnet") and name.endswith("_aps"):
        name = name.removesuffix("_aps")
    elif ours.get("blur", 1) == 1 and {} not in conversions and not any(conversions):
        return {}
    return host | dict(model_name=name, num_classes=classes)


def _dense_models(config: Any, size: tuple[int, int] | None) -> Comparison:
    from arm_plugin.openmmlab.predictor import Predictor

    if "backbone" not in config.model:
        raise UsageError("This config's model has no backbone.")
    predictor = Predictor(config, None, masks=True)
    if size is None and config.default_scope == "mmseg":
        size = config.model.get("data_preprocessor", {}).get("size")
    size = size or ((800, 1280) if config.default_scope == "mmdet" else (512, 512))
    channels = config.model.backbone.get("in_channels", 3)
    whole = count(predictor, lambda: predictor.raw_outputs(channels, size))
    names = [str(config.model.backbone.type)]
    backbones = [_count_shapes_alone(predictor.model.backbone, channels, size)]
    wholes = [whole]
    if host := _HOST_BACKBONES.get(names[0].rpartition(".")[2]):
        config = copy.deepcopy(config)
        kept = {k: v for k, v in config.model.backbone.items() if k not in OUR_OPTIONS}
        config.model.backbone = kept | dict(type=host)
        stock = _count_shapes_alone(Predictor(config, None).model.backbone, channels, size)
        names.append(host)
        # The heads are the same, and a detector's work depends on how many boxes it proposes.
        figures = zip(whole, backbones[0], stock, strict=True)
        wholes.append(Cost(*(total - ours + theirs for total, ours, theirs in figures)))
        backbones.append(stock)
    return Comparison((size[0], size[1]), names, {"Backbone": backbones, "Whole model": wholes})
