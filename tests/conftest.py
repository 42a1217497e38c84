import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import arm_plugin  # noqa: F401 (registers the models)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("ARM_PLUGIN_TEST_DATA"):
        pytest.skip("ARM_PLUGIN_TEST_DATA does not name a folder of real images")
    return Path(os.environ["ARM_PLUGIN_TEST_DATA"]).resolve()
