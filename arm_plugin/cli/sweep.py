"""`arm-plugin sweep`."""

import argparse
import sys
from typing import Any

from arm_plugin.cli import runs, tables
from arm_plugin.files import check_outputs, csv_line, printable, write_whole
from arm_plugin.inference.factory import files_of


def add_commands(commands: Any) -> None:
    command = commands.add_parser("sweep", help="train a config over a grid of settings and seeds")
    add = command.add_argument
    add("config", help=runs.CONFIG_HELP)
    add("--over", nargs="+", action="extend", default=[], metavar="KEY=A,B", help="values to try")
    add("--seeds", type=int, default=1, metavar="N", help="runs for each setting (default: 1)")
    add("--csv", metavar="FILE", help="also write the table as CSV")
    add("--work-dir", help="holds a folder for each run (default: work_dirs/sweep_<config>)")
    runs.add_config_arguments(command)
    runs.add_amp(command)
    command.set_defaults(run=_sweep)


def _sweep(args: argparse.Namespace) -> int:
    from arm_plugin.training.sweeping import grid_of, summary, sweep

    grid = grid_of(args.over)
    check_outputs({"--csv": args.csv}, files_of(args.config))
    flags = [f"--{k}={v}" for k, v in {"amp": args.amp, "data-root": args.data_root}.items() if v]

    def say(text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)

    found = sweep(args.config, grid, args.seeds, args.cfg_options, flags, args.work_dir, say)
    names = list(dict.fromkeys(name for own in found.values() for run in own for name in run))
    rows = [
        (point, len(own), [summary(own, name) for name in names]) for point, own in found.items()
    ]
    if args.csv:
        heading = [*grid, "runs", *(f"{name} {part}" for name in names for part in ("mean", "std"))]
        lines = (
            [*point, count, *(x for pair in pairs for x in pair)] for point, count, pairs in rows
        )
        write_whole(args.csv, b"".join([csv_line(heading), *map(csv_line, lines)]))
    cells = [
        [*point, str(count), *map(tables.spread, names, pairs)] for point, count, pairs in rows
    ]
    print(tables.markdown([[*grid, "Runs", *names], *cells]))
    return int(any(count < args.seeds for _, count, _ in rows))
