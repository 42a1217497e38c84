"""Time our models against their hosts, interleaved in one run, and print the ratios.

Each model runs in the memory format in which it is fastest.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import timm
import torch
from torch import nn

import arm_plugin  # noqa: F401 (registers the models)

HOSTS = {
    "swin_t_arm": "swin_tiny_patch4_window7_224",
    "deit_s_arm": "deit_small_patch16_224",
    "resnet18_aps": "resnet18",
    "resnet50_aps": "resnet50",
    "resnet20_cifar_aps": "resnet20_cifar",
}
Step = Callable[[], None]


def make_step(name: str, batch: int, training: bool, channels_last: bool, device: str) -> Step:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = timm.create_model(name).train(training)
    model.to(device).to(memory_format=layout)
    images = torch.randn(batch, *model.pretrained_cfg["input_size"], device=device)
    images = images.contiguous(memory_format=layout)
    labels = torch.zeros(batch, dtype=torch.long, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def step() -> None:
        with torch.set_grad_enabled(training):
            logits = model(images)
        if training:
            nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        if images.is_cuda:
            torch.cuda.synchronize()

    return step


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def fastest_step(name: str, batch: int, training: bool, device: str) -> Step:
    steps = [make_step(name, batch, training, last, device) for last in (False, True)]
    return min(steps, key=lambda step: min(seconds(step) for _ in range(3)))


def compare(ours: Step, host: Step, rounds: int) -> str:
    ratios, host_times = [], []
    for index in range(rounds):
        # Alternate who goes first, so that neither always inherits the other's caches.
        times = {step: seconds(step) for step in ((ours, host) if index % 2 else (host, ours))}
        ratios.append(times[ours] / times[host])
        host_times.append(times[host])
    low, median, high = statistics.quantiles(ratios, n=4)
    return f"{median:.2f}× ({low:.2f}–{high:.2f}) of {statistics.median(host_times) * 1e3:.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(HOSTS)}")
    parser.add_argument("--batch", type=int, default=8, help="at 224 px; CIFAR takes 16 times it")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if unknown := set(args.models) - set(HOSTS):
        parser.error(f"no host is known for {', '.join(sorted(unknown))}")
    if args.rounds < 2:
        parser.error("--rounds must be at least 2")

    threads = torch.get_num_threads()
    print(f"torch {torch.__version__}, timm {timm.__version__}, {args.device}, {threads} threads")
    print(f"Median ratio (quartiles) of {args.rounds} rounds\n")
    print("| Model | Host | Batch | Forward | Training step |\n|---|---|---|---|---|")
    for name in args.models or HOSTS:
        batch = args.batch * (16 if "cifar" in name else 1)
        cells = [f"`{name}`", f"`{HOSTS[name]}`", str(batch)]
        for training in (False, True):
            ours, host = (
                fastest_step(n, batch, training, args.device) for n in (name, HOSTS[name])
            )
            cells.append(compare(ours, host, args.rounds))
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
