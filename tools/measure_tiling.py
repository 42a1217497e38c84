"""Compare Tiled with MONAI's sliding window and mmseg's slide mode. It needs both libraries.

The segmenter is the first half of a trained ResNet-18, with stride 8, under a random head.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import timm
import torch
from mmseg.models import EncoderDecoder
from monai.inferers import sliding_window_inference
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import to_tensor

from arm_plugin import Tiled
from arm_plugin.data.collection import collect

TILE, CLASSES, PHOTOGRAPH = 512, 8, 256


def segmenter(has_norm: bool) -> nn.Module:
    torch.manual_seed(0)
    body = list(timm.create_model("resnet18.a1_in1k", pretrained=True).children())[:6]
    head = [nn.Conv2d(128, CLASSES, 1), nn.Upsample(scale_factor=8, mode="bilinear")]
    return nn.Sequential(*body, *[nn.InstanceNorm2d(128)] * has_norm, *head).eval()


def mosaic(folder: str, side: int) -> Image.Image:
    samples, count = collect(folder).samples, -(-side // PHOTOGRAPH)
    picture = Image.new("RGB", (side, side))
    for index in range(count**2):
        photograph: Any = samples[index % len(samples)].open()
        row, column = divmod(index, count)
        picture.paste(photograph.resize((PHOTOGRAPH,) * 2), (PHOTOGRAPH * column, PHOTOGRAPH * row))
    return picture


def slide(model: nn.Module, step: int, x: Tensor) -> Tensor:
    host = SimpleNamespace(
        test_cfg=SimpleNamespace(crop_size=(TILE, TILE), stride=(step, step)),
        out_channels=CLASSES,
        encode_decode=lambda tile, _: model(tile),
    )
    return EncoderDecoder.slide_inference(host, x, [{}])


@torch.no_grad()
def compare(model: nn.Module, x: Tensor) -> None:
    window = partial(sliding_window_inference, roi_size=TILE, sw_batch_size=1, predictor=model)
    tiled = Tiled(model, TILE)
    ways: dict[str, Callable[[Tensor], Any]] = {
        "The whole image": model,
        "Tiled": tiled,
        "MONAI": window,
        "MONAI, Gaussian": partial(window, mode="gaussian"),
        "mmseg, step 341": partial(slide, model, 341),
        "mmseg, step 336": partial(slide, model, 336),
    }
    print(f"Stride {tiled.stride}, reach {tiled.reach}, step {tiled.layout.step}", *tiled.notes)
    whole, seconds = model(x), {}
    for name, run in ways.items():
        start = time.perf_counter()
        found = run(x)
        seconds[name] = time.perf_counter() - start
        wrong = (found.argmax(1) != whole.argmax(1)).float().mean()
        error, ratio = (found - whole).abs().max(), seconds[name] / seconds["The whole image"]
        print(f"| {name} | {100 * wrong:.2f} | {error:.1g} | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a folder of photographs, which are laid side by side")
    parser.add_argument("--side", type=int, default=2048)
    args = parser.parse_args()
    pixels = to_tensor(mosaic(args.images, args.side))[None]
    for has_norm in (False, True):
        compare(segmenter(has_norm), pixels)
