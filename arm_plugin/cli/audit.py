"""`arm-plugin audit`."""

import argparse
import re
import sys
from itertools import chain
from pathlib import Path
from typing import Any

from arm_plugin.catalog import CHECKPOINT_SUFFIXES, is_config
from arm_plugin.data.views import KINDS
from arm_plugin.errors import UsageError
from arm_plugin.files import check_outputs

BELOW_FLOOR = 3
_NUMBERS = {
    "limit": "audit a random choice of N images",
    "seed": "for the shifts and that choice (default: 0)",
    "shifts": "of each kind, for each image (default: 2)",
    "circular_shift": "the largest, in pixels (default: 32 at 224 px, 3 at 32 px)",
    "crop_shift": "the largest, in pixels (default: 4 at 224 px, 3 at 32 px)",
    "delta_images": "measure δ by layer on the first N images; 0 turns it off (default: 16)",
    "ap_offset": "ΔAP's largest offset; 0 turns it off (default: 1)",
    "size": "the input's side, or a dense model's short side (default: the model's own)",
    "batch_size": "views in one forward pass",
}


def add_commands(commands: Any) -> None:
    command = commands.add_parser("audit", help="measure how much models flicker under shifts")
    add = command.add_argument
    add(
        "models",
        nargs="+",
        metavar="MODEL",
        help="a timm name, a checkpoint from `train`, or a config and then its checkpoint",
    )
    add("--images", metavar="PATH", help="a file, a folder, class folders, COCO or ADE20K")
    add("--lock", action="store_true", help="compare each model with itself under GridLock")
    add("--json", metavar="FILE", help="write all figures and settings")
    add("--html", metavar="FILE", help="write one self-contained page")
    add(
        "--fail-below",
        action="append",
        default=[],
        type=_floors,
        metavar="[KIND=]SHARE",
        help=f"exit with {BELOW_FLOOR} if a consistency is lower, such as 0.95 or crop=0.95",
    )
    add(
        "--corruptions",
        nargs="?",
        const=True,
        metavar="DIR",
        help="errors and mCE on an ImageNet-C folder; without one, on generated corruptions",
    )
    for name, text in _NUMBERS.items():
        add(f"--{name.replace('_', '-')}", type=int, metavar="N", help=text)
    add("--confident", type=float, metavar="SCORE", help="a box counts from here (default: 0.5)")
    add("--classes", metavar="FILE", help="the model's class names, one on each line")
    add("--no-ood", dest="ood", action="store_false", help="skip the flipped and erased sets")
    add(
        "--untrained", dest="pretrained", action="store_false", help="random weights for timm names"
    )
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    command.set_defaults(run=_audit)


def _floors(text: str) -> dict[str, float]:
    kind, _, number = text.rpartition("=")
    if kind not in ("", *KINDS) or not re.fullmatch(r"0?\.\d+|0|1(\.0*)?", number):
        raise argparse.ArgumentTypeError(
            f"{text} must be a share from 0 to 1, alone or after one of {'=, '.join(KINDS)}="
        )
    return dict.fromkeys([kind] if kind else KINDS, float(number))


def _audit(args: argparse.Namespace) -> int:
    from arm_plugin.auditing import audit
    from arm_plugin.auditing.run import files_read

    models: list[Any] = []
    for word in args.models:
        after_config = models and isinstance(models[-1], str) and is_config(models[-1])
        models.append(
            (models.pop(), word) if after_config and word.endswith(CHECKPOINT_SUFFIXES) else word
        )
    inputs = chain(filter(None, [args.classes]), files_read(models, args.images, args.corruptions))
    check_outputs({"--json": args.json, "--html": args.html}, inputs)
    names = [*_NUMBERS, "confident", "corruptions", "ood", "pretrained", "device", "lock"]
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    if args.classes:
        options["classes"] = _read_names(Path(args.classes))

    report = audit(models, args.images, **options)
    if args.json:
        report.save_json(args.json)
    print(report, flush=True)
    if args.html:
        report.save_html(args.html)
    floors = sorted((pair for each in args.fail_below for pair in each.items()), key=lambda p: p[1])
    failures = report.below(dict(floors))  # the highest for each kind
    for failure in failures:
        print(f"arm-plugin: {failure}", file=sys.stderr)
    return BELOW_FLOOR if failures else 0


def _read_names(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
