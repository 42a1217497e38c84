"""The `arm_*` arguments of every model, which docs/models.md explains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from arm_plugin.errors import UsageError, check_choice, check_integer, is_integer
from arm_plugin.layers.own_filters import name_of
from arm_plugin.ops.kernels import SIGMA_RANGE, THETA_RANGE

PLACES = ("attention", "embedding", "patches", "merge")
# Ours, and not the paper's. Files store a preset by its name, so its values must never change.
PRESETS: dict[str, dict[str, Any]] = dict(
    overlap=dict(
        arm_filter="gaussian",
        arm_kernel_size=5,
        arm_gamma=1,
        arm_modulation="bounded",
        arm_places=("attention", "patches", "merge"),
        arm_overlap=4,
    )
)
_OF_THE_BANK = ("arm_theta", "arm_sigma", "arm_estimator", "arm_groups")


@dataclass(frozen=True)
class ARMOptions:
    arm_filter: str | type = "bank"
    arm_blocks: int | Sequence[int] | None = None
    arm_kernel_size: int = 3
    arm_bank_size: int = 8
    arm_dog_count: int = 2
    arm_seed: int = 0
    arm_theta: Sequence[float] = THETA_RANGE
    arm_gamma: Sequence[float] | None = None
    arm_sigma: Sequence[float] = SIGMA_RANGE
    arm_estimator: str = "position"
    arm_groups: int = 1
    arm_modulation: str = "free"
    arm_places: str | Sequence[str] = ("attention",)
    arm_overlap: int = 2

    def __post_init__(self) -> None:
        object.__setattr__(self, "arm_filter", name_of(self.arm_filter))
        check_choice("arm_kernel_size", self.arm_kernel_size, range(3, 16, 2))
        check_integer("arm_bank_size", self.arm_bank_size, 1, 1024)
        check_integer("arm_dog_count", self.arm_dog_count, 0)
        if self.arm_dog_count >= self.arm_bank_size:
            raise UsageError(
                f"arm_dog_count={self.arm_dog_count} leaves no Gaussian in a bank of "
                f"arm_bank_size={self.arm_bank_size}. Lower the first or raise the second."
            )
        check_integer("arm_seed", self.arm_seed, 0, 2**63 - 1)
        for name, least in (("arm_theta", -1000), ("arm_gamma", 0.001), ("arm_sigma", 0.001)):
            if name != "arm_gamma" or self.arm_gamma is not None:
                object.__setattr__(self, name, _interval(name, getattr(self, name), least))
        check_choice("arm_estimator", self.arm_estimator, ("position", "image"))
        check_integer("arm_groups", self.arm_groups, 1)
        check_choice("arm_modulation", self.arm_modulation, ("free", "bounded", "none"))
        self._read_places()
        for name in _OF_THE_BANK if self.arm_filter != "bank" else ():
            if getattr(self, name) != getattr(ARMOptions, name):
                raise UsageError(f"{name} shapes the bank, and arm_filter={self.arm_filter!r}.")
        if self.arm_filter != "bank" and self.arm_gamma and len(set(self.arm_gamma)) > 1:
            raise UsageError(f"arm_gamma must be one number with arm_filter={self.arm_filter!r}.")

    def _read_places(self) -> None:
        given = self.arm_places
        places = list(given) if isinstance(given, list | tuple) and given else [given]
        for place in places:
            check_choice("arm_places", place, PLACES)
        if "embedding" in places and "patches" in places:
            raise UsageError("The places 'embedding' and 'patches' are one layer. Choose one.")
        if "attention" not in places and self.arm_blocks is not None:
            raise UsageError(f"arm_blocks needs 'attention' among arm_places={given!r}.")
        check_choice("arm_overlap", self.arm_overlap, (2, 4))
        if self.arm_overlap == 4 and "patches" in places and self.arm_kernel_size > 7:
            raise UsageError("With arm_overlap=4, arm_kernel_size must be 7 at the most.")
        object.__setattr__(self, "arm_places", tuple(each for each in PLACES if each in places))

    def on_overlapping_patches(self) -> "ARMOptions":
        """Sizes count half patches there, so that a finer map is filtered over the same pixels."""
        if self.arm_overlap == 2 or "patches" not in self.arm_places:
            return self
        gamma = self.arm_gamma and [2 * end for end in self.arm_gamma]
        size = 2 * self.arm_kernel_size - 1
        return replace(self, arm_kernel_size=size, arm_gamma=gamma, arm_overlap=2)

    def block_indices(self, depth: int, default_count: int) -> list[int]:
        """Resolve `arm_blocks`, a count of leading blocks or their indices, for `depth` blocks."""
        if "attention" not in self.arm_places:
            return []
        blocks = default_count if self.arm_blocks is None else self.arm_blocks
        if not isinstance(blocks, Sequence):
            check_integer("arm_blocks", blocks, 1, depth)
            return list(range(blocks))
        in_range = all(is_integer(index) and 0 <= index < depth for index in blocks)
        if not blocks or not in_range or len(set(blocks)) < len(blocks):
            raise UsageError(
                f"arm_blocks={blocks!r} must be a count of leading blocks, "
                f"or distinct block indices from 0 to {depth - 1}."
            )
        return sorted(blocks)


def without_preset(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """With the values that `arm_preset` stands for, where no argument says otherwise."""
    rest = dict(arguments)
    if (name := rest.pop("arm_preset", None)) is None:
        return rest
    check_choice("arm_preset", name, tuple(PRESETS))
    return PRESETS[name] | rest


def first_quarter(blocks: Sequence[Any]) -> int:
    """How many of a ViT's blocks get ARM by default."""
    return max(len(blocks) // 4, 1)


def _interval(name: str, value: Any, least: float) -> tuple[float, float]:
    ends = list(value) if isinstance(value, list | tuple) else [value, value]
    are_numbers = len(ends) == 2 and all(isinstance(end, Real) for end in ends)
    if not are_numbers or not least <= ends[0] <= ends[1] <= 1000:
        raise UsageError(
            f"{name}={value!r} must be a number from {least:g} to 1000, or two of them in order."
        )
    return float(ends[0]), float(ends[1])
