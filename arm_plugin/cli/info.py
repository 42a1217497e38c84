"""`arm-plugin info`."""

import argparse
from typing import Any

from arm_plugin.cli import models
from arm_plugin.cli.tables import aligned


def add_commands(commands: Any) -> None:
    command = commands.add_parser("info", help="count parameters and FLOPs, beside the host's")
    add = command.add_argument
    add("model", metavar="MODEL|CONFIG", help="a name, a checkpoint or a config")
    add("--size", type=models.size, help="a side, or HEIGHTxWIDTH (default: the model's own)")
    add(
        "--cfg-options",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="change a config's settings",
    )
    command.set_defaults(run=_info)


def _short(count: float) -> str:
    scale, unit = next(((s, u) for s, u in ((1e9, "G"), (1e6, "M")) if count >= s), (1e3, "k"))
    return f"{count / scale:.3f} {unit}"


def _info(args: argparse.Namespace) -> None:
    from arm_plugin.counting import compare

    sides = (args.size, args.size) if isinstance(args.size, int) else args.size
    size, names, parts = compare(args.model, args.cfg_options, sides)
    has_host = len(names) > 1
    rows = [["", names[0], *([f"{names[1]} (host)", "Ratio"] if has_host else [])]]
    for part, costs in parts.items():
        for title, values, text in (
            ("Parameters", [cost.parameters for cost in costs], "{:,}".format),
            ("FLOPs", [cost.flops for cost in costs], _short),
            ("Multiply-adds", [cost.flops // 2 for cost in costs], _short),
        ):
            ratio = [f"{values[0] / values[1]:.4f}"] if has_host else []
            rows.append([f"{part}: {title}" if part else title, *map(text, values), *ratio])
    print(f"One image of {size[0]}×{size[1]} px.\n\n{aligned(rows)}\n")
    print("A multiply-add is two FLOPs. The papers' tables count multiply-adds.")
