"""Runs a model once, to learn what it does not say of itself."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from timm.data import ImageNetInfo
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_forward_pre_hook

from arm_plugin.data.bands import MAX_PIXELS
from arm_plugin.data.collection import Sample, readable
from arm_plugin.data.decoding import Raster, decode
from arm_plugin.data.views import Scene, Shift
from arm_plugin.errors import UsageError
from arm_plugin.inference import outputs
from arm_plugin.inference.preprocessing import USUAL_SIDE

if TYPE_CHECKING:
    from arm_plugin.inference.predictor import Predictor

_MOST_TRIED = 20  # images that do not have the bands that are asked for


def probe(predictor: "Predictor", samples: Sequence[Sample] = ()) -> None:
    """Learn the channels, the task and the classes, on the first of `samples` that can be read."""
    if predictor.tile and predictor.is_probed:  # on one tile, which is all that it ever sees
        return
    samples = samples or [Sample("a grey picture", Image.new("L", (USUAL_SIDE,) * 2, 128))]
    given, errors = predictor.preprocessing, []
    with predictor.running():
        for channels in _channel_counts(predictor, samples[0]):
            predictor.preprocessing = given.changed(channels=channels)
            # A dense model may not take a classifier's square of a side that the user has chosen.
            for is_dense in (False, True) if isinstance(given.size, int) else (False,):
                try:
                    return _learn(predictor, _first_view(predictor, samples, is_dense))
                except UsageError as error:
                    errors.append(error)
    predictor.preprocessing = given
    # A model that wants other bands than the images have fails first, and says the least.
    raise next((error for error in errors if isinstance(error, _NoImage)), errors[0])


class _NoImage(UsageError):
    pass


def first_convolution(model: Any) -> int | None:
    """Its input channels, which are most often the model's."""
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    return next((weight.shape[1] for weight in weights if weight.dim() == 4), None)


def _channel_counts(predictor: "Predictor", sample: Sample) -> Iterator[int | None]:
    if predictor.preprocessing.channels or isinstance(sample.source, Tensor):
        yield None
        return
    counts = [3, first_convolution(predictor.model), 1]
    with suppress(Exception):  # an unreadable file, which is named later
        pixels = decode(sample.source, MAX_PIXELS)
        own = pixels.values.shape[2] if isinstance(pixels, Raster) else len(pixels.getbands())
        # Two bands cannot serve as three, and a model that takes them must not get one.
        counts.insert(
            0 if own == 2 and isinstance(pixels, Raster) and not pixels.has_alpha else 2, own
        )
    yield from dict.fromkeys(filter(None, counts))


def _first_view(predictor: "Predictor", samples: Sequence[Sample], is_dense: bool) -> Tensor:
    skipped: dict[str, str] = {}
    for sample, picture in readable(
        samples[:_MOST_TRIED], skipped, predictor.preprocessing.reading
    ):
        if is_dense:
            return Scene(picture, predictor.preprocessing.framing("segmentation"), 0).view(Shift())
        return predictor.scene(sample, picture).view(Shift())
    raise _NoImage(f"{predictor.name} can use no image. {next(iter(skipped.values()))}")


def _learn(predictor: "Predictor", view: Tensor) -> None:
    """What can be seen of the modules that run counts too, even inside a function."""
    modules = []

    def inspect(module: nn.Module, inputs: Any) -> None:
        modules.append(module)
        # Before it runs: a BatchNorm would overwrite its statistics.
        if module.training and (isinstance(module, _BatchNorm) or _drops_out(module)):
            raise UsageError(
                f"{predictor.name} runs a {type(module).__name__} in training mode, which would "
                "make its answers random. Call .eval() on the model first."
            )

    with register_module_forward_pre_hook(inspect):
        output = predictor.run_views([view])
    if output.task == "detection":
        outputs.check_box_format(output.values[0])
    if predictor.weights == "unknown" and _look_untrained(modules):
        predictor.weights = "untrained"
    if outputs.has_one_score(output):
        _learn_one_score(predictor, view, output.values)
    if output.task == "classification":
        predictor.class_count = max(output.values.shape[1], 2)
        _name_classes(predictor, predictor.class_count)
    predictor.known_task, predictor.is_probed = output.task, True


def _learn_one_score(predictor: "Predictor", view: Tensor, score: Tensor) -> None:
    """A logit of 0.3 looks like a probability, so other pictures must show which it is."""
    if predictor.scores is None:
        noise = torch.rand(view.shape, generator=torch.Generator().manual_seed(0))
        others = [0 * noise, 0 * noise + 1, noise]
        if next(predictor.parameters(), None) is not None or predictor.origin:
            others += [100 * noise, -100 * noise, 100 * noise - 50]  # a function may not take these
        scores = (predictor.run_views([other]).values for other in others)
        is_bounded = all(map(outputs.in_unit_range, itertools.chain([score], scores)))
        predictor.scores = "probabilities" if is_bounded else "logits"
        kind = "probability, which counts from 0.5" if is_bounded else "logit, which counts from 0"
        predictor.note(f"Its one output is taken for class 1's {kind}. Change that with --scores.")
    if predictor.given_classes and len(predictor.given_classes) == 1:
        predictor.given_classes = [f"not {predictor.given_classes[0]}", *predictor.given_classes]


def _name_classes(predictor: "Predictor", count: int) -> None:
    names, imagenet = predictor.given_classes, ImageNetInfo().label_names()
    if names is not None and len(names) > count:
        raise UsageError(f"{predictor.name} has {count} outputs for {len(names)} classes.")
    if count == len(imagenet) + 1 and len(names or imagenet) == len(imagenet):
        predictor.given_classes = ["background", *(names or imagenet)]
        others = "the 1,000 classes" if names else "ImageNet's classes"
        predictor.note(f"Its 1,001 outputs are taken for a background class, and then {others}.")
    elif names is None and count == len(imagenet):
        predictor.given_classes = imagenet
        predictor.note("Its 1,000 outputs are taken for ImageNet's classes.")
    elif names is not None and len(names) == count - 1:
        predictor.note(
            f"It has {count} outputs for {len(names)} classes, and the last stays unnamed. If its "
            "first output is a background class, list that first among the classes."
        )


def _drops_out(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0


def _look_untrained(modules: list[Any]) -> bool:
    """Any training moves the norms' weights, or else the biases, off the 1 and 0 they start at."""
    norms = [each for each in modules if isinstance(each, _BatchNorm | nn.LayerNorm | nn.GroupNorm)]
    biases = [each.bias for each in modules if isinstance(getattr(each, "bias", None), Tensor)]
    values = [parameter for norm in norms for parameter in norm.parameters()] or biases
    return bool(values) and all(((value == 0) | (value == 1)).all() for value in values)
