"""Which views of an image are run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor

from arm_plugin.auditing.settings import ERASED_SHARES, Settings
from arm_plugin.data.views import KINDS, Scene, Shift, draw_shift


@dataclass(frozen=True)
class Plan:
    """The random choices for one image. They depend on the seed and its place alone."""

    shifts: list[Shift]
    erased_at: tuple[float, float]

    @classmethod
    def draw(cls, settings: Settings, index: int) -> "Plan":
        assert settings.circular_shift and settings.crop_shift
        random = np.random.default_rng([settings.seed, index])
        erased_at = (random.random(), random.random())
        shifts = []
        for _ in range(settings.shifts):
            shifts += [
                Shift("circular", *draw_shift(settings.circular_shift, random)),
                Shift("crop", *draw_shift(settings.crop_shift, random)),
                Shift("subpixel", *random.uniform(-0.5, 0.5, 2).tolist()),
            ]
        return cls(shifts, erased_at)

    def views(self, scene: Scene, ood: bool) -> list[Callable[[], Tensor]]:
        """Makers of the unshifted view and the shifted; with `ood`, three for each altered set."""
        makers = [partial(scene.view, shift) for shift in (Shift(), *self.shifts)]
        erasers = [partial(scene.erased, share, self.erased_at) for share in ERASED_SHARES]
        alterations: list[Callable[[], Scene]] = [scene.flipped, *erasers] if ood else []
        for alter in (cache(each) for each in alterations):
            makers += [partial(_view, alter, shift) for shift in (Shift(), *self.shifts[:2])]
        return list(makers)

    def by_kind(self, outputs: list[Any]) -> Iterator[tuple[str, list[tuple[Shift, Any]]]]:
        pairs = list(zip(self.shifts, outputs[1:], strict=False))
        for kind in KINDS:
            yield kind, [(shift, output) for shift, output in pairs if shift.kind == kind]


def _view(scene: Callable[[], Scene], shift: Shift) -> Tensor:
    return scene().view(shift)
