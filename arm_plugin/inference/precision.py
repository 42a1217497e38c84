"""What mixed precision means on each device."""

import torch

from arm_plugin.errors import UsageError, check_choice


def choose_precision(amp: bool | str, device: str) -> str | None:
    """The type to compute in. `amp` is False, True for the device's usual type, or a type."""
    if not amp:
        return None
    on_cpu = device.startswith("cpu")
    precision = ("bfloat16" if on_cpu else "float16") if amp is True else str(amp)
    check_choice("amp", precision, ("float16", "bfloat16"))
    if on_cpu and precision == "float16":
        raise UsageError("--amp float16 needs a GPU. A CPU takes --amp bfloat16.")
    # Not is_bf16_supported, which counts a slow emulation.
    is_old = device.startswith("cuda") and torch.cuda.get_device_capability() < (8, 0)
    if is_old and precision == "bfloat16":
        raise UsageError("This GPU has no bfloat16. Use --amp float16.")
    return precision
