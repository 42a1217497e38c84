"""What `--amp` means on each device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from mmengine.config import Config
from mmengine.device import get_device

from arm_plugin.errors import UsageError, check_choice


def choose(config: Config, amp: bool | str) -> str | None:
    """The type to compute in. `amp` is False, True for the device's usual type, or a type."""
    if not amp:
        return None
    on_cpu = get_device() == "cpu"
    precision = ("bfloat16" if on_cpu else "float16") if amp is True else str(amp)
    check_choice("amp", precision, ("float16", "bfloat16"))
    if config.get("default_scope") == "mmdet" and (on_cpu or precision == "bfloat16"):
        raise UsageError(
            "--amp needs a GPU and float16 for a detector: mmcv's operators have no bfloat16."
        )
    if on_cpu and precision == "float16":
        raise UsageError("--amp float16 needs a GPU. A CPU takes --amp bfloat16.")
    # Not is_bf16_supported, which counts a slow emulation.
    is_old = get_device() == "cuda" and torch.cuda.get_device_capability() < (8, 0)
    if is_old and precision == "bfloat16":
        raise UsageError("This GPU has no bfloat16. Use --amp float16.")
    return precision


def for_training(config: Config, precision: str | None) -> None:
    if precision == "float16":
        config.optim_wrapper.type = "AmpOptimWrapper"
    elif precision == "bfloat16":
        config.optim_wrapper.type = "BFloat16OptimWrapper"
        for key in ("loss_scale", "dtype"):  # of a config that is written for AmpOptimWrapper
            config.optim_wrapper.pop(key, None)


@contextmanager
def for_testing(precision: str | None) -> Iterator[None]:
    """mmengine's test loop has only a switch, and takes the type from the context around it."""
    if precision == "bfloat16" and get_device() == "cuda":
        with torch.autocast("cuda", torch.bfloat16, enabled=False):
            yield
    else:
        yield
