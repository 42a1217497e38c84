import numpy as np
import pytest
from PIL import Image


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Class folders whose colour is the label: 24 training images, and 9 for validation."""
    root = tmp_path_factory.mktemp("data") / "my photos é"
    random = np.random.default_rng(0)
    for split, count in (("train", 8), ("val", 3)):
        for label, name in enumerate(["red", "green", "blue"]):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = random.integers(0, 128, (40, 48, 3), dtype=np.uint8)
                pixels[..., label] += 100
                Image.fromarray(pixels).save(root / split / name / f"{index}.png")
    return root
