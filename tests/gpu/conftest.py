"""These tests run on a GPU if there is one, and else in Triton's interpreter."""

import importlib.util

import pytest
import torch

if not importlib.util.find_spec("triton"):
    collect_ignore_glob = ["*.py"]


@pytest.fixture(scope="session")
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session")
def with_triton():
    """Call a function with the kernels on, and check that it launched one."""
    from triton.runtime import KernelInterface

    def call(function, *arguments):
        launches, launch = [], KernelInterface.__getitem__
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ARM_PLUGIN_TRITON", "1")
            patch.setattr(
                KernelInterface, "__getitem__", lambda *both: launches.append(1) or launch(*both)
            )
            result = function(*arguments)
        assert launches
        return result

    return call
