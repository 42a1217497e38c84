"""Whether weights fit a model."""

from torch import Tensor, nn

from arm_plugin.errors import CheckpointError, some_of


def load_exactly(model: nn.Module, weights: dict[str, Tensor], source: str, cure: str = "") -> None:
    """Load a whole model for evaluation, where any misfit would give figures without meaning."""
    misfit = f"{source} does not fit the config's model."
    try:
        missing, unexpected = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        cause = " ".join(line.strip() for line in str(error).splitlines()[:2])
        raise CheckpointError(f"{misfit} {cause}{cure}") from error
    if missing or unexpected:
        raise CheckpointError(
            f"{misfit} Missing: {some_of(missing) or 'none'}. "
            f"Unexpected: {some_of(unexpected) or 'none'}.{cure}"
        )
