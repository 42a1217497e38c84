"""Time our models and their peers against their hosts, interleaved in one run, and print ratios.

Each model runs in the memory format in which it is fastest. On a GPU, ours also run with Triton.
"""

import argparse
import contextlib
import importlib.util
import itertools
import os
import re
import statistics
import time
from collections.abc import Callable, Iterable

import timm
import torch
from benchmark_models import Builders, groups
from torch import nn

Shape = tuple[int, int, int]  # batch, height, width
OURS = re.compile(r"_arm$|_aps$|^SwinARM$|^GridLock$")
TRITON = " with Triton"


class Step:
    """One forward pass, or one training step, of one model."""

    def __init__(
        self, name: str, model: nn.Module, shape: Shape, training: bool, args: argparse.Namespace
    ) -> None:
        self.triton, self.training, self.amp = name.endswith(TRITON), training, args.amp
        self.model: Callable[..., torch.Tensor] = model.to(args.device)
        model.train(training)
        self.images = torch.randn(shape[0], 3, *shape[1:], device=args.device)
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
        self.held = self.images.nbytes + sum(each.nbytes for each in model.state_dict().values())

        def lay_out(layout: torch.memory_format) -> float:
            model.to(memory_format=layout)  # type: ignore[call-overload]
            self.images = self.images.contiguous(memory_format=layout)
            return min(self.seconds() for _ in range(2))

        times = {each: lay_out(each) for each in (torch.contiguous_format, torch.channels_last)}
        if times[torch.contiguous_format] < times[torch.channels_last]:
            lay_out(torch.contiguous_format)
        if args.compile:
            self.model = torch.compile(model, dynamic=False)
            self.seconds()

    def seconds(self) -> float:
        os.environ["ARM_PLUGIN_TRITON"] = str(int(self.triton))
        start, kind = time.perf_counter(), self.images.device.type
        precision = torch.autocast(kind, torch.bfloat16) if self.amp else contextlib.nullcontext()
        with torch.set_grad_enabled(self.training), precision:
            outputs = self.model(self.images)
        if self.training:
            maps = [outputs] if isinstance(outputs, torch.Tensor) else outputs
            torch.stack([each.float().square().mean() for each in maps]).sum().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        if self.images.is_cuda:
            torch.cuda.synchronize(self.images.device)
        return time.perf_counter() - start

    def peak_bytes(self) -> int:
        """Of tensors: the weights, the input, and the most that a step allocates at once."""
        if self.images.is_cuda:
            device = self.images.device
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
            self.seconds()
            return self.held + torch.cuda.max_memory_allocated(device) - before
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it would log each start and stop
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self.seconds()
        assert profile.kineto_results
        events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return self.held + max(itertools.accumulate(event.nbytes() for event in events))


def interleave(steps: list[Step], rounds: int) -> list[list[float]]:
    """The order turns in each round, so that none always inherits the same one's caches."""
    times: list[list[float]] = [[] for _ in steps]
    for turn in range(rounds):
        order = list(range(len(steps)))[:: -1 if turn % 2 else 1]
        for index in order[turn // 2 % len(steps) :] + order[: turn // 2 % len(steps)]:
            times[index].append(steps[index].seconds())
    return times


def ratio(times: Iterable[float], others: Iterable[float]) -> str:
    ratios = [ours / theirs for ours, theirs in zip(times, others, strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{median:.2f} ({low:.2f}–{high:.2f})"


def compare(group: Builders, shape: Shape, args: argparse.Namespace) -> None:
    rows = {name: [name, "×".join(map(str, shape))] for name in group}
    for training in (False, True):
        names = [name for name in group if not (training and name.startswith("GridLock"))]
        steps = [Step(name, group[name](), shape, training, args) for name in names]
        times, peaks = interleave(steps, args.rounds), [step.peak_bytes() for step in steps]
        rows[names[0]] += [
            f"{statistics.median(times[0]) * 1e3:.0f} ms",
            f"{peaks[0] / 1e6:.0f} MB",
        ]
        for name, own, peak in list(zip(names, times, peaks, strict=True))[1:]:
            rows[name] += [ratio(own, times[0]), f"{peak / peaks[0]:.2f}"]
        if args.compile:
            torch.compiler.reset()
    for cells in rows.values():
        print(f"| {' | '.join([*cells, '', ''][:6])} |", flush=True)


def scale(group: Builders, shape: Shape, args: argparse.Namespace) -> None:
    """A model whose cost is linear takes 10 times as long for each."""
    batch, height, width = shape
    shapes = [shape, (10 * batch, height, width), (batch, 2 * height, 5 * width)]
    for name, build in group.items():
        steps = [Step(name, build(), each, False, args) for each in shapes]
        usual, *larger = interleave(steps, args.rounds)
        cells = [name, "×".join(map(str, shape)), *(ratio(each, usual) for each in larger)]
        print(f"| {' | '.join(cells)} |", flush=True)


def shapes_for(host: str, args: argparse.Namespace) -> list[Shape]:
    if "cifar" in host:
        return [(16 * args.batch, 32, 32)] * ("224" in args.sizes)
    known = {"224": (args.batch, 224, 224), "800x1333": (max(args.batch // 21, 1), 800, 1333)}
    return [known[size] for size in args.sizes]


def chosen_groups(args: argparse.Namespace) -> list[Builders]:
    on_triton = args.device != "cpu" and not args.compile and importlib.util.find_spec("triton")
    found = []
    for group in groups():
        host, *others = group
        if names := [name for name in others if name in (args.models or others)]:
            found.append({name: group[name] for name in (host, *names)})
            found[-1] |= {n + TRITON: group[n] for n in names if on_triton and OURS.search(n)}
    return found


def main() -> None:
    known = list(dict.fromkeys(name for group in groups() for name in list(group)[1:]))
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(known)}")
    add("--sizes", nargs="+", choices=["224", "800x1333"], default=["224"])
    add("--batch", type=int, default=8, help="at 224 px; CIFAR takes 16 times it, 800x1333 a 21st")
    add("--rounds", type=int, default=21)
    add("--compile", action="store_true", help="under torch.compile, the host too")
    add("--amp", action="store_true", help="under autocast to bfloat16")
    add(
        "--scaling", action="store_true", help="forward time at ten times the batch, and the pixels"
    )
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if unknown := set(args.models) - set(known):
        parser.error(f"{', '.join(sorted(unknown))}: not one of {', '.join(known)}")
    if args.rounds < 2 or args.batch < 1:
        parser.error("--rounds must be at least 2, and --batch at least 1")

    on_cpu = args.device == "cpu"
    device = (
        f"{torch.get_num_threads()} threads" if on_cpu else torch.cuda.get_device_name(args.device)
    )
    mode = f"{'compiled' if args.compile else 'eager'}, {'bfloat16' if args.amp else 'float32'}"
    print(f"torch {torch.__version__}, timm {timm.__version__}, {device}, {mode}")
    print(f"Median ratio (quartiles) of {args.rounds} rounds\n")
    titles = ["Forward", "Memory", "Training step", "Memory"]
    titles = ["Model", "Input", *(["10× the batch", "10× the pixels"] if args.scaling else titles)]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for group in chosen_groups(args):
        for shape in shapes_for(next(iter(group)), args):
            (scale if args.scaling else compare)(group, shape, args)


if __name__ == "__main__":
    main()
