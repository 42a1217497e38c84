"""Whether code runs eagerly, or is being turned into a graph."""

import torch

# The public name is newer than torch 2.1.
_is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


def is_eager() -> bool:
    """False under torch.compile, torch.export and tracing. TorchScript needs its own test."""
    return not (_is_compiling() or torch.jit.is_tracing())
