"""Hooks that tests put into a run."""

import atexit
import os
import signal
import sys
from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS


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
