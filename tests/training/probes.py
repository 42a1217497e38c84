"""Hooks that tests put into a run."""

import atexit
import os
import signal
import sys
from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.registry import HOOKS, OPTIM_WRAPPERS
from timm.utils import unwrap_model


@HOOKS.register_module()
class DumpEachRank(Hook):
    def after_train(self, runner):
        torch.save(runner.model.module.state_dict(), Path(runner.work_dir, f"rank{runner.rank}.pt"))
        atexit.register(write_thread_names, Path(runner.work_dir, f"threads{runner.rank}.txt"))


def write_thread_names(file):
    file.write_text("".join(name.read_text() for name in Path("/proc/self/task").glob("*/comm")))


@HOOKS.register_module()
class KillWhileWriting(Hook):
    """Sends SIGKILL once a file has been opened for writing, and holds the start of a file."""

    def __init__(self, name, epoch):
        self.name, self.epoch = name, epoch

    def before_train_epoch(self, runner):
        if runner.epoch + 1 == self.epoch:
            sys.addaudithook(self.on_event)

    def on_event(self, event, args):
        if event == "open" and self.name in str(args[0]) and "w" in str(args[1]):
            descriptor = os.open(args[0], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.write(descriptor, b"" if self.name == "last_checkpoint" else b"PK\x03\x04")
            os.kill(os.getpid(), signal.SIGKILL)


@HOOKS.register_module()
class Poison(Hook):
    """From step `at` on, or for `steps` steps, the loss or a gradient is not finite."""

    def __init__(self, at, steps=10**9, what="loss", rank=0):
        self.steps, self.what, self.rank = range(at, at + steps), what, rank

    def before_train(self, runner):
        model = unwrap_model(runner.model)
        parse = model.parse_losses

        def is_due():
            return runner.iter + 1 in self.steps and runner.rank == self.rank

        def poisoned(losses):
            if is_due() and self.what == "loss":
                losses["loss_poison"] = torch.nan * next(model.parameters()).sum()
            return parse(losses)

        model.parse_losses = poisoned
        if self.what == "gradient":
            last = list(model.parameters())[-1]
            last.register_hook(lambda grad: grad * torch.nan if is_due() else grad)


@OPTIM_WRAPPERS.register_module()
class ScaledOnCpu(AmpOptimWrapper):
    """mmengine's float16 wrapper, whose scaler works on a CPU too."""

    def __init__(self, init_scale=65536.0, **kwargs):
        OptimWrapper.__init__(self, **kwargs)
        self.loss_scaler = torch.amp.GradScaler("cpu", init_scale)
        self._scale_update_param = self.cast_dtype = None


@HOOKS.register_module()
class RecordRates(Hook):
    def before_train_iter(self, runner, **_):
        with Path(runner.work_dir, "rates.txt").open("a") as file:
            print(runner.optim_wrapper.get_lr()["lr"][0], file=file)
