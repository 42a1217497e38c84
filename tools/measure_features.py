"""Run `steady` on a headless transformer with and without ARM, and compare its features."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from arm_plugin import Predictor, load, steady
from arm_plugin.adapters.arm import arms
from arm_plugin.data.class_names import ClassNames
from arm_plugin.data.collection import Sample, collect
from arm_plugin.data.views import Shift, draw_shift
from arm_plugin.metrics.intervals import difference

COLUMNS = ("Nearest-neighbour accuracy, %", "Drift, crops of 4 px", "Drift, sub-pixel shifts")


class ClassToken(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.body = transformers.AutoModel.from_pretrained(name)

    def forward(self, images: Tensor) -> Tensor:
        return self.body(pixel_values=images).last_hidden_state[:, 0]


def embed(model: Predictor, samples: list[Sample], moved: bool) -> Tensor:
    """(images, views, features), of length 1: the usual view, and if `moved` two shifted ones."""
    found = []
    for index, sample in enumerate(samples):
        scene, random = model.scene(sample, sample.open(), 4), np.random.default_rng(index)
        crop = Shift("crop", *draw_shift(4, random))
        shifts = [Shift(), crop, Shift("subpixel", *random.uniform(-0.5, 0.5, 2).tolist())]
        found.append(model.run_views(list(map(scene.view, shifts[: 3 if moved else 1]))).values)
    return F.normalize(torch.stack(found), dim=2)


def score(gallery: Tensor, queries: Tensor, matches: Tensor) -> list[np.ndarray]:
    """For each column, a value for each query. Drift is a share of the distance between images."""
    nearest = (queries @ gallery.T).argmax(2)
    apart = torch.pdist(queries[:, 0]).mean()
    drifts = (queries[:, 1:] - queries[:, :1]).norm(dim=2).T / apart
    return [100 * each.numpy() for each in (matches.gather(1, nearest).float().mean(1), *drifts)]


def compared(ours: np.ndarray, theirs: np.ndarray) -> str:
    tallies = (np.column_stack([each, np.ones_like(each)]) for each in (ours, theirs))
    figure: Any = difference(next(tallies), next(tallies), is_share=False)
    return "{value:+.2f} ({low:.2f} to {high:.2f})".format(**figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("tuning", help="class folders of ImageNet, which are also the gallery of neighbours")
    add("held_out", help="ImageNet's root, or class folders")
    add("--model", default="facebook/dinov2-small")
    add("--size", type=int, default=126)
    add("--steps", type=int, default=120)
    add("--work-dir", type=Path, default=Path("work_dirs/features"), help="for states to resume")
    args = parser.parse_args()

    names = ClassNames(load("resnet18.a1_in1k", pretrained=False).given_classes or [])
    gallery = collect(args.tuning).samples
    known = [names.label(each.folders) for each in gallery]
    queries = [s for s in collect(args.held_out).samples if names.label(s.folders) in known]
    matches = torch.tensor([[names.label(each.folders)] for each in queries]) == torch.tensor(known)

    pixels: dict[str, Any] = dict(mean=IMAGENET_DEFAULT_MEAN, std=IMAGENET_DEFAULT_STD)
    stock = load(ClassToken(args.model).eval(), size=args.size, crop_pct=0.875, **pixels)
    print(f"{len(queries)} queries, {len(gallery)} in the gallery\n")
    print(f"| Model | {' | '.join(COLUMNS)} |\n{'|---' * 4}|")
    scores = []
    for title, keeps in (("Stock", None), ("Without ARM", True), ("With ARM", False)):
        model, state = stock, args.work_dir / f"{title}.pth"
        if keeps is not None:
            options = dict(steps=args.steps, keep_architecture=keeps, state=state, progress=False)
            model = steady(stock, args.tuning, **options)
        scores.append(
            score(embed(model, gallery, False)[:, 0], embed(model, queries, True), matches)
        )
        print(
            f"| {title} | {' | '.join(f'{each.mean():.2f}' for each in scores[-1])} |", flush=True
        )
    print(f"| With ARM, less without | {' | '.join(map(compared, scores[2], scores[1]))} |\n")
    gates = torch.cat([arm.opening() for arm in arms(model)])
    print(f"Gates: {gates.min():.3f} to {gates.max():.3f}, with a mean of {gates.mean():.3f}")


if __name__ == "__main__":
    main()
