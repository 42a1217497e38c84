"""Compare ImageNet classifiers with their locked selves, on class folders of photographs.

GridLock was tuned on every second file, starting with the first. This reports on the others.
"""

import argparse
from pathlib import Path

import numpy as np
import timm
import torch
from timm.data import ImageNetInfo, resolve_data_config
from torch import Tensor

from arm_plugin import GridLock
from arm_plugin.data.images import open_image
from arm_plugin.data.views import Framing, Scene, Shift, draw_shift

NEIGHBOURS = [(0, 1), (1, 0), (1, 1), (1, -1)]
NOISE = 2 / 255
# Places in the list of views, whose first is the unshifted one.
CHANGES = {
    "Crop, 1 px": [1, 2, 3, 4],
    "Crop, up to 8 px": [5, 6],
    "Sub-pixel": [7],
    "Noise of 2/255": [8],
}
CROPS = 7


def views_of(scene: Scene, random: np.random.Generator) -> Tensor:
    crops = [(0, 0), *NEIGHBOURS, draw_shift(8, random), draw_shift(8, random)]
    views = [scene.view(Shift("crop", *crop)) for crop in crops]
    views.append(scene.view(Shift("subpixel", *random.uniform(-0.5, 0.5, 2).tolist())))
    noise = torch.tensor(random.normal(0, NOISE, views[0].shape), dtype=torch.float32)
    return torch.stack([*views, (views[0] + noise).clamp(0, 1)])


@torch.no_grad()
def probabilities(name: str, files: list[Path], strides: list[int]) -> Tensor:
    """(models, images, views, classes): the stock model's, then a locked one's for each stride."""
    model = timm.create_model(name, pretrained=True).eval().to(memory_format=torch.channels_last)
    config = resolve_data_config(model=model)
    framing = Framing(config["input_size"][1:], config["crop_pct"])
    mean, deviation = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
    results = []
    for index, file in enumerate(files):
        views = views_of(Scene(open_image(file), framing, 8), np.random.default_rng(index))
        views = ((views - mean) / deviation).contiguous(memory_format=torch.channels_last)
        locked = [GridLock(model, stride)(views) for stride in strides]
        results.append(torch.stack([model(views), *locked]).softmax(-1))
    return torch.stack(results, 1)


def interval(resampled: Tensor, digits: int) -> str:
    low, high = resampled.quantile(torch.tensor([0.025, 0.975])).tolist()
    return f"({low:.{digits}f} to {high:.{digits}f})"


def report(found: Tensor, labels: Tensor) -> None:
    count = len(labels)
    draws = torch.randint(count, (2000, count), generator=torch.Generator().manual_seed(0))
    print("| Change | Flips, % | Locked | Total variation | Locked | Ratio |\n" + "|---" * 6 + "|")
    for title, places in CHANGES.items():
        flips = 100 * (found[:, :, places].argmax(-1) != found[:, :, :1].argmax(-1)).float()
        stock, locked = ((found[:, :, places] - found[:, :, :1]).abs().sum(-1) / 2).mean(2)
        ratios = locked[draws].mean(1) / stock[draws].mean(1)
        print(
            f"| {title} | {flips[0].mean():.1f} | {flips[1].mean():.1f} | {stock.mean():.4f} | "
            f"{locked.mean():.4f} | {locked.mean() / stock.mean():.2f} {interval(ratios, 2)} |"
        )
    right = 100 * (found[:, :, :CROPS].argmax(-1) == labels[:, None]).float()
    stock, locked = right.mean(2)
    print(
        f"Top-1 over the {CROPS} crops: {stock.mean():.1f}, locked {locked.mean():.1f}: "
        f"{(locked - stock).mean():+.1f} {interval((locked - stock)[draws].mean(1), 1)}. "
        f"On the centre crop: {right[0, :, 0].mean():.1f}, locked {right[1, :, 0].mean():.1f}.\n",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="one folder for each WordNet id")
    parser.add_argument("models", nargs="+", metavar="MODEL", help="timm names")
    parser.add_argument("--tuning", action="store_true", help="use the other half")
    parser.add_argument("--strides", nargs="+", type=int, default=[32, 16], metavar="N")
    args = parser.parse_args()
    files = sorted(args.images.glob("*/*.JPEG"))[0 if args.tuning else 1 :: 2]
    if not files:
        parser.error(f"{args.images} holds no class folders of .JPEG files")
    ids = ImageNetInfo().label_names()
    labels = torch.tensor([ids.index(file.parent.name) for file in files])
    for name in args.models:
        found = probabilities(name, files, args.strides)
        for index, stride in enumerate(args.strides, 1):
            print(f"{name}, stride {stride}, {len(files)} images, 95% bootstrap intervals\n")
            report(found[[0, index]], labels)


if __name__ == "__main__":
    main()
