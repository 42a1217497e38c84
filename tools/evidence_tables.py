"""The runs of each table in docs/results.md: a shipped config, and what differs from it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Run:
    name: str
    title: str
    config: str
    options: tuple[str, ...] = ()
    seed: int = 0
    start: "Run | None" = None  # the run whose last weights it fine-tunes

    @property
    def key(self) -> str:
        return f"{self.name}-{self.seed}"

    def recipe(self) -> dict[str, Any]:
        own = dict(config=self.config, options=list(self.options), seed=self.seed)
        return own | ({"start": self.start.recipe()} if self.start else {})


@dataclass(frozen=True)
class Table:
    name: str
    runs: list[Run]
    measures: tuple[str, ...] = ()  # any of "depth", "corruptions" and "lock"
    split: str = "test"  # whatever makes a choice is measured on "val"


def _backbone(**arguments: Any) -> tuple[str, ...]:
    return tuple(f"model.backbone.{name}={value}" for name, value in arguments.items())


def _resnet(name: str, title: str, **arguments: Any) -> Run:
    return Run(f"resnet20-{name}", title, "cifar10/resnet20-short", _backbone(**arguments))


def _swin(name: str, title: str, variant: str, seeds: int = 3, **arguments: Any) -> list[Run]:
    options = ("train_cfg.max_epochs=10", *_backbone(**arguments))
    config = f"cifar10/swin-narrow{variant}"
    return [Run(f"swin-{name}", title, config, options, seed) for seed in range(seeds)]


def _tuned(name: str, title: str, epochs: int, weight: float, views: str, **arguments: Any) -> Run:
    options = [
        f"train_cfg.max_epochs={epochs}",
        f"model.real_shifts.consistency={weight}",
        *_backbone(**{"model_name": "resnet20_cifar", **arguments}),
    ]
    if views:
        options.append(f"model.real_shifts.resampling={views}")
    return Run(name, title, _STEADY, tuple(options), start=_BASELINE)


def _trial(name: str, title: str, weight: float = 8, views: str = "", **arguments: Any) -> Run:
    title = f"{title}, weight {weight}"
    return _tuned(f"trial-{name}-{weight}", title, 1, weight, views, **arguments)


_APS, _STEADY = "resnet20_cifar_aps", "cifar10/resnet20-steady-finetune"
_BASELINE = _resnet("baseline", "Baseline")
_TABLES = [
    Table(
        "aps",
        [
            _BASELINE,
            _resnet("lpf3", "LPF-3", blur=3),
            _resnet("aps", "APS", model_name=_APS),
            _resnet("aps-input", "APS, on the input", model_name=_APS, aps_select="input"),
            _resnet("aps-image", "APS, one choice", model_name=_APS, aps_select="image"),
            _resnet("aps3", "APS-3", model_name=_APS, blur=3),
        ],
        ("depth", "lock"),
    ),
    Table(
        "swin",
        [
            *_swin("baseline", "No ARM", ""),
            *_swin("gaussian", "ARM, Gaussian", "-arm", arm_filter="gaussian"),
            *_swin("learned", "ARM, learned", "-arm", arm_filter="learned"),
            *_swin("bank", "ARM, bank", "-arm"),
            *_swin("aps", "APS", "-aps"),
            *_swin("both", "APS and the bank", "-arm-aps"),
        ],
        ("corruptions",),
    ),
    Table(
        "trials",
        [
            _BASELINE,
            _trial("plain", "No blur", blur=1),
            _trial("blur", "LPF-5", blur=5),
            _trial("aps", "APS-5", blur=5, model_name=_APS),
            _trial("mixed", "LPF-5, sharp and soft views", views="nearest,bilinear", blur=5),
        ],
        ("lock",),
        "val",
    ),
    Table(
        "shifts",
        [
            _BASELINE,
            _tuned("resnet20-augmented", "Shift augmentation, 12 epochs", 12, 0, "bicubic", blur=1),
            Run("resnet20-tuned", "`resnet20-steady-finetune`", _STEADY, start=_BASELINE),
        ],
        ("lock",),
    ),
]
TABLES = {table.name: table for table in _TABLES}
