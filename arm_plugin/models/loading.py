"""What happens when a state dict meets one of our models.

The checks raise directly: mmengine's loader only logs the errors that modules report to it.
"""

import logging
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from arm_plugin.errors import CheckpointError
from arm_plugin.layers.arm import ARM

logger = logging.getLogger("arm_plugin")


def guard_loading(model: nn.Module) -> None:
    """Make `model` close ARM on stock weights, and refuse weights that would load wrongly."""
    # The public spelling of this hook is newer than torch 2.1.
    model._register_load_state_dict_pre_hook(_before_load, with_module=True)


def some_of(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _before_load(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    given = {key.removeprefix(prefix) for key in state if key.startswith(prefix)}
    if prefix and not given:
        return  # the weights are for another part of a larger model
    own = model.state_dict()
    if given.isdisjoint(own):
        raise CheckpointError(
            f"No key of the checkpoint matches {type(model).__name__}. The checkpoint has "
            f"{some_of(given) or 'no keys'}; the model has {some_of(own)}."
        )
    arms = {name: module for name, module in model.named_modules() if isinstance(module, ARM)}
    if not arms:
        return
    # Keys of blocks that the model lacks altogether, as after pruning, are not our concern.
    modules = dict(model.named_modules())
    given_arm = {key for key in given if ".arm." in key and key.split(".arm.")[0] in modules}
    if given_arm:
        own_arm = {key: value for key, value in own.items() if ".arm." in key}
        _check_arm_state(own_arm, {key: state[prefix + key] for key in given_arm})
    else:
        _close(arms, state, prefix)


def _check_arm_state(own: dict[str, Tensor], given: dict[str, Tensor]) -> None:
    faults = []
    if missing := own.keys() - given.keys():
        faults.append(f"it lacks {some_of(missing)}")
    if extra := given.keys() - own.keys():
        faults.append(f"the model has no place for {some_of(extra)}")
    for key in sorted(own.keys() & given.keys()):
        if own[key].shape != given[key].shape:
            faults.append(f"its {key} is {tuple(given[key].shape)}, not {tuple(own[key].shape)}")
            break
        if key.endswith(".bank") and not (own[key].is_meta or given[key].is_meta):
            dogs = [int((bank.sum((1, 2)) < 0.5).sum()) for bank in (given[key], own[key])]
            if dogs[0] != dogs[1]:
                faults.append(f"its bank has arm_dog_count={dogs[0]}, not {dogs[1]}")
                break
    if faults:
        raise CheckpointError(
            f"The checkpoint's ARM weights do not fit the model: {'; '.join(faults)}. Build the "
            "model with the arm_filter, arm_blocks, arm_kernel_size, arm_bank_size and "
            "arm_dog_count that it was trained with, or drop every '.arm.' key to start closed."
        )


def _close(arms: dict[str, ARM], state: dict[str, Tensor], prefix: str) -> None:
    """Add a closed ARM to `state` for each block whose attention it holds."""
    closed = 0
    for name, arm in arms.items():
        attention = f"{prefix}{name.removesuffix('arm')}attn."
        weights = [
            value
            for key, value in state.items()
            if key.startswith(attention) and key.endswith("weight")
        ]
        if weights:
            closed += 1
            # A meta model is loaded with assign=True, which keeps these tensors as they are.
            like = weights[0] if arm.gate.is_meta else arm.gate
            for key, value in arm.initial_state(gate=0.0).items():
                state[f"{prefix}{name}.{key}"] = value.to(like.device, like.dtype)
    if closed:
        logger.warning(
            "These weights were trained without ARM, so ARM starts closed in %d blocks: outputs "
            "equal the stock model's, and ARM still needs fine-tuning.",
            closed,
        )
