"""The 1,797 handwritten 8×8 digits that scikit-learn bundles."""

import numpy as np

from arm_plugin.data.labelled import LabelledImages


def read_digits() -> LabelledImages:
    from sklearn.datasets import load_digits  # only this data set needs scikit-learn

    digits = load_digits()
    grey = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    return LabelledImages(grey[..., None].repeat(3, -1), digits.target, list("0123456789"))
