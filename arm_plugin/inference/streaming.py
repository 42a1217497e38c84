"""Runs a model over any number of images, and holds only a few of them at a time."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from arm_plugin.data.bands import Picture, Reading, Remark, Remarks
from arm_plugin.data.collection import Sample, readable
from arm_plugin.data.images import UnreadableImage
from arm_plugin.data.views import Scene
from arm_plugin.errors import UsageError, check_integer, check_score
from arm_plugin.inference import probing
from arm_plugin.inference.results import Result, result_of

if TYPE_CHECKING:
    from arm_plugin.inference.predictor import Predictor


class Answered(NamedTuple):
    result: Result
    picture: Picture


class _Prepared(NamedTuple):
    sample: Sample
    picture: Picture
    remarks: list[Remark]
    scene: Scene
    view: Tensor


def from_first_readable(samples: Sequence[Sample], skipped: dict[str, str]) -> Sequence[Sample]:
    """Any image has one band, so this holds for every model."""
    for sample, _ in readable(samples, skipped, Reading(channels=1)):
        return samples[next(i for i, each in enumerate(samples) if each is sample) :]
    raise UsageError(f"No image can be used, of {len(samples)}. {next(iter(skipped.values()))}")


def stream(
    predictor: "Predictor",
    samples: Sequence[Sample],
    confident: float = 0.5,
    workers: int = 2,
    skipped: dict[str, str] | None = None,
) -> Iterator[Answered]:
    """In order. An unreadable image goes into `skipped`, and without that is an error."""
    check_score("confident", confident)
    check_integer("workers", workers, 0, 64)
    if not predictor.is_probed:
        probing.probe(predictor, from_first_readable(samples, {}))
    reading, classes, remarks = predictor.preprocessing.reading, predictor.classes, Remarks()

    def prepare(sample: Sample) -> _Prepared | None:
        try:
            picture, remarked = sample.read(reading)
        except UnreadableImage as error:
            if skipped is None:
                raise UsageError(str(error)) from error
            skipped[sample.name] = str(error)
            return None
        scene = predictor.scene(sample, picture)
        return _Prepared(sample, picture, remarked, scene, predictor.view(scene))

    prepared = filter(None, ahead(prepare, samples, workers))
    with predictor.running():
        for first in prepared:
            batch = [first, *itertools.islice(prepared, predictor.usual_batch(first.view) - 1)]
            answers = predictor.answer([each.view for each in batch])
            for each, answer in zip(batch, answers, strict=True):
                remarks.add(each.sample.name, each.remarks)
                result = result_of(each.sample.name, answer, each.scene, classes, confident)
                yield Answered(result, each.picture)
    for note in remarks.notes():
        predictor.note(note)


def ahead(
    function: Callable[[Any], Any], items: Iterable[Any], workers: int, each: int = 4
) -> Iterator[Any]:
    """`map` on threads, which decode side by side. The executor's own would take all at once."""
    if not workers:
        yield from map(function, items)
        return
    waiting: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > each * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
