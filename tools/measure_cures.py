"""Compare pretrained classifiers with their cured selves, on labelled photographs."""

import argparse
import copy
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from benchmark_models import with_early_blur
from torch import Tensor, nn

from arm_plugin import GridLock, add_aps, load
from arm_plugin.data.class_names import ClassNames
from arm_plugin.data.collection import Sample, collect
from arm_plugin.data.views import Scene, Shift, draw_shift


class MeanOfViews(nn.Module):
    """The mean of the logits over views one pixel apart along the diagonal."""

    def __init__(self, model: nn.Module, count: int) -> None:
        super().__init__()
        self.model, self.count = model, count

    def forward(self, x: Tensor) -> Tensor:
        moves = range(-(self.count // 2), self.count - self.count // 2)
        views = (F.pad(x, [move, -move] * 2, "replicate") for move in moves)
        return torch.stack([self.model(view) for view in views]).mean(0)


CURES: dict[str, Callable[[nn.Module], nn.Module]] = {
    "lock": partial(GridLock, stride=32),
    "lock-16": partial(GridLock, stride=16),
    "aps-input": partial(add_aps, aps_select="input"),
    "aps-image": partial(add_aps, aps_select="image"),
    "blur": with_early_blur,
    "mean-2": partial(MeanOfViews, count=2),
    "mean-4": partial(MeanOfViews, count=4),
}
CHANGES = {
    "1px": "Crop, 1 px",
    "4px": "Crop, up to 4 px",
    "8px": "Crop, up to 8 px",
    "subpixel": "Sub-pixel",
    "noise": "Noise of 2/255",
}


def changed_views(scene: Scene, random: np.random.Generator, draws: int) -> dict[str, list[Tensor]]:
    shifts = {
        "1px": [Shift("crop", *step) for step in [(0, 1), (1, 0), (1, 1), (1, -1)]],
        "8px": [Shift("crop", *draw_shift(8, random)) for _ in range(2 * draws)],
        "subpixel": [
            Shift("subpixel", *random.uniform(-0.5, 0.5, 2).tolist()) for _ in range(draws)
        ],
    }
    views = {change: [scene.view(shift) for shift in own] for change, own in shifts.items()}
    still = scene.view(Shift())
    noise = torch.tensor(random.normal(0, 2 / 255, still.shape), dtype=torch.float32)
    views["4px"] = [scene.view(Shift("crop", *draw_shift(4, random))) for _ in range(2 * draws)]
    return views | {"none": [still], "noise": [(still + noise).clamp(0, 1)]}


@torch.no_grad()
def measure(name: str, samples: list[Sample], args: argparse.Namespace) -> None:
    stock = load(name)
    stock.model.to(memory_format=torch.channels_last)
    models = [stock.model, *(CURES[cure](copy.deepcopy(stock.model)) for cure in args.cures)]
    models += [load(file).model.eval().to(memory_format=torch.channels_last) for file in args.files]
    names = ClassNames(stock.given_classes or [])
    labels = torch.tensor([names.label(sample.folders) for sample in samples])
    found: dict[str, list[Tensor]] = {change: [] for change in ("none", *args.changes)}
    for index, sample in enumerate(samples):
        views = changed_views(
            stock.scene(sample, sample.open(), 8), np.random.default_rng(index), args.draws
        )
        batch = torch.stack([view for change in found for view in views[change]])
        batch = stock.preprocessing.normalise(batch).contiguous(memory_format=torch.channels_last)
        logits = torch.stack([model(batch) for model in models])
        parts = logits.split([len(views[change]) for change in found], 1)
        for change, part in zip(found, parts, strict=True):
            found[change].append(part)
    for index, cure in enumerate([*args.cures, *args.files], 1):
        print(f"{name} and {cure}, {len(samples)} images, 95% bootstrap intervals\n")
        report({change: torch.stack(own, 1)[[0, index]] for change, own in found.items()}, labels)


def report(logits: dict[str, Tensor], labels: Tensor) -> None:
    """For each change, (stock and cured, images, views, classes)."""
    count, still = len(labels), logits["none"]
    draws = torch.randint(count, (2000, count), generator=torch.Generator().manual_seed(0))

    def compared(pair: Tensor, compare: Callable[..., Tensor], digits: int) -> str:
        resampled = compare(*pair[:, draws].mean(2).flip(0))
        low, high = resampled.quantile(torch.tensor([0.025, 0.975])).tolist()
        return (
            f"{compare(*pair.mean(1).flip(0)):.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
        )

    print("| Change | Flips, % | Cured | Ratio: logits' drift | Ratio: total variation |")
    print("|---" * 5 + "|")
    for change, moved in list(logits.items())[1:]:
        flips = 100 * (moved.argmax(-1) != still.argmax(-1)).float().mean((1, 2))
        drift = (moved - still).norm(dim=-1).mean(2)
        variation = (moved.softmax(-1) - still.softmax(-1)).abs().sum(-1).mean(2)
        ratios = " | ".join(compared(each, torch.div, 2) for each in (drift, variation))
        print(f"| {CHANGES[change]} | {flips[0]:.1f} | {flips[1]:.1f} | {ratios} |")
    crops = torch.cat([logits[key] for key in ("none", "1px", "4px", "8px") if key in logits], 2)
    right = 100 * (crops.argmax(-1) == labels[:, None]).float().mean(2)
    print(
        f"Top-1 over {crops.shape[2]} crops: {right[0].mean():.1f}, cured {right[1].mean():.1f}, "
        f"a change of {compared(right, torch.sub, 1)}.\n",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("images", help="class folders, or ImageNet's root")
    add("models", nargs="+", metavar="MODEL", help="timm names")
    add("--cures", nargs="*", choices=CURES, default=list(CURES))
    add("--files", nargs="+", default=[], metavar="FILE", help="cured models, as from steady")
    add("--changes", nargs="+", choices=CHANGES, default=list(CHANGES))
    add("--draws", type=int, default=1, help="that many times the random shifts")
    add("--half", type=int, choices=(0, 1), help="every second file, starting with this one")
    args = parser.parse_args()
    samples = collect(args.images).samples
    if not all(sample.folders for sample in samples):
        parser.error(f"{args.images} holds images that have no class")
    for name in args.models:
        measure(name, samples if args.half is None else samples[args.half :: 2], args)


if __name__ == "__main__":
    main()
