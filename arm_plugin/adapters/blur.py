"""Adds a binomial blur to the strided layers of any network."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.fx
from timm.layers import to_2tuple
from torch import Tensor, nn

from arm_plugin.adapters import padding, record, tracing
from arm_plugin.adapters.resnet import set_stride
from arm_plugin.errors import UsageError, check_choice
from arm_plugin.layers.aps import PhaseConv2d, Sampler, SamplingOptions, StemConv2d
from arm_plugin.ops.sampling import subsample

torch.fx.wrap("subsample")

Model = TypeVar("Model", bound=nn.Module)


def _samples(layer: Any) -> bool:
    """Our own pools and residual blocks leave their stride to a sampler."""
    return (
        isinstance(layer, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d) or _sampler_of(layer) is not None
    )


def _sampler_of(layer: Any) -> Sampler | None:
    sampler = getattr(layer, "sampler", None)
    return sampler if isinstance(sampler, Sampler) and not isinstance(layer, nn.Conv2d) else None


def strided_layers(
    model: nn.Module, size: tracing.Size, call: Callable[[Tensor], Any] | None = None
) -> dict[str, int]:
    """Each layer that subsamples, and the network's total stride after it."""
    shrunk = {
        name: max(uses)
        for name, uses in tracing.shrinkage(model, size, call).items()
        if _samples(model.get_submodule(name))
    }
    whole = max((sides[0] for sides, _ in shrunk.values()), default=0)  # a model may resize
    return {name: round(whole / sides[0]) * factor for name, (sides, factor) in shrunk.items()}


def blurred_layers(model: nn.Module) -> dict[str, int]:
    """With the size of each one's blur."""
    sizes = {
        name: sampler.blur if (sampler := _sampler_of(layer)) else blur_before(layer)
        for name, layer in model.named_modules()
    }
    return {name: size for name, size in sizes.items() if size > 1}


def add_blur(model: Model, layers: Sequence[str], size: int = 3) -> Model:
    """Blur what these layers subsample, in place. The weights and keys are kept.

    A centred max pool, or one of our blocks, runs at stride 1 and then blurs. Others blur first.
    """
    check_choice("blur", size, (2, 3, 5))
    if present := blurred_layers(model):
        if present != dict.fromkeys(layers, size):
            raise UsageError("This model has a blur already. Convert one that has none.")
        return model
    found: dict[str, Any] = dict(model.named_modules())
    if strange := [name for name in layers if not _samples(found.get(name))]:
        raise UsageError(f"This model has no convolution or pool {strange[0]}, to blur.")
    wraps = any(getattr(each, "padding_mode", "") == "circular" for each in found.values())
    border = "circular" if wraps else "zeros"
    for layer in map(found.__getitem__, layers):
        if padding.is_centred_max_pool(layer):
            sampler = Sampler(to_2tuple(layer.stride)[0], SamplingOptions(padding_mode=border))
            padding.sample_pool(layer, sampler.train(layer.training))
        if own := _sampler_of(layer):
            own.set_blur(size)
            for conv in (each for each in layer.modules() if isinstance(each, PhaseConv2d)):
                set_stride(conv, 1)
        else:
            layer.blur_size, layer.blur_border = size, border
            layer.register_forward_pre_hook(_blur_input)
    record.note(model, "add_blur", dict(layers=list(layers), size=size))
    return model


def blur_before(layer: Any) -> int:
    return layer.blur_size if _blur_input in layer._forward_pre_hooks.values() else 1


def _blur_input(layer: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    x, *others = inputs
    if isinstance(layer, StemConv2d) and not others:
        others = [layer.sampler.input_phase(x)]  # from the picture, which no device has rounded
    return subsample(x, None, 1, layer.blur_size, layer.blur_border), *others
