"""ImageNet-C's corruption errors (Hendrycks and Dietterich)."""

from collections.abc import Mapping

# AlexNet's mean top-1 error over the five severities.
ALEXNET = {
    "gaussian_noise": 0.886428,
    "shot_noise": 0.894468,
    "impulse_noise": 0.922640,
    "defocus_blur": 0.819880,
    "glass_blur": 0.826268,
    "motion_blur": 0.785948,
    "zoom_blur": 0.798360,
    "snow": 0.866816,
    "frost": 0.826572,
    "fog": 0.819324,
    "brightness": 0.564592,
    "contrast": 0.853204,
    "elastic_transform": 0.646056,
    "pixelate": 0.717840,
    "jpeg_compression": 0.606500,
}
EXTRA = ("speckle_noise", "gaussian_blur", "spatter", "saturate")


def mean_corruption_error(errors: Mapping[str, float]) -> float | None:
    """mCE from errors between 0 and 1. It needs all fifteen, and ignores the extra ones."""
    if not ALEXNET.keys() <= errors.keys():
        return None
    return 100 * sum(errors[name] / alexnet for name, alexnet in ALEXNET.items()) / len(ALEXNET)
