"""The options of an audit."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm.auto import tqdm

from arm_plugin.data.collection import Sample
from arm_plugin.data.views import SMALL_INPUT
from arm_plugin.errors import UsageError, check_integer


@dataclass(frozen=True)
class Settings:
    """docs/audit.md explains each. None stands for a default that depends on the models."""

    seed: int = 0
    limit: int | None = None
    shifts: int = 2
    circular_shift: int | None = None
    crop_shift: int | None = None
    ood: bool = True
    delta_images: int = 16
    confident: float = 0.5
    ap_offset: int = 1
    corruptions: bool | str | Path = False
    size: int | None = None
    classes: Sequence[str] | None = None
    pretrained: bool = True
    batch_size: int | None = None
    device: str | None = None
    progress: bool = True
    lock: bool = False

    def __post_init__(self) -> None:
        ranges = dict(
            seed=(0, 2**32 - 1),
            limit=(1, None),
            shifts=(1, 256),
            circular_shift=(1, 1024),
            crop_shift=(1, 128),
            delta_images=(0, None),
            ap_offset=(0, 15),
            size=(8, 4096),
            batch_size=(1, None),
        )
        for name, (low, high) in ranges.items():
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, low, high)
        if isinstance(self.classes, str | Path):
            raise UsageError(f"classes={self.classes!r} must be a list of names.")
        if self.classes is not None:
            if len(self.classes) == 0:
                raise UsageError("classes holds no names.")
            object.__setattr__(self, "classes", [str(name) for name in self.classes])
        if not 0 <= self.confident <= 1:
            raise UsageError(f"confident={self.confident!r} must be a score from 0 to 1.")
        try:
            torch.empty(0, device=self.device)
        except (RuntimeError, AssertionError) as error:  # torch asserts that it has CUDA
            cause = str(error).splitlines()[0]
            raise UsageError(f"device={self.device!r} cannot be used: {cause}") from error

    def with_progress(self, samples: list[Sample], title: str) -> Iterable[Sample]:
        hidden = None if self.progress else True  # None hides it outside a terminal
        return tqdm(samples, title, unit="image", delay=1, leave=False, disable=hidden)

    def for_input(self, side: int) -> "Settings":
        """With the shifts that suit the shortest side that any of the models sees."""
        small = 3 if side > 16 else 1
        circular, crop = (min(side // 7, 32), 4) if side > SMALL_INPUT else (small, small)
        return dataclasses.replace(
            self, circular_shift=self.circular_shift or circular, crop_shift=self.crop_shift or crop
        )
