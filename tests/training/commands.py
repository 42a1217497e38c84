"""Runs the commands in processes of their own, on narrowed ImageNet configs."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SMALL_DATA = [
    "model.backbone.num_classes=3",
    "train_cfg.max_epochs=2",
    "default_hooks.logger.interval=1",
    *(
        f"{split}_dataloader.{setting}"
        for split in ("train", "val", "test")
        for setting in ("batch_size=4", "num_workers=0", "dataset.transform.input_size=32")
    ),
]
SWIN = dict(img_size=32, embed_dim=8, depths=(2, 2), num_heads=(1, 2), window_size=4)
SMALL_SWIN = SMALL_DATA + [f"model.backbone.{key}={value}" for key, value in SWIN.items()]
SMALL_RESNET = SMALL_DATA + ["model.backbone.layers=(1,1,1,1)", "model.backbone.channels=(8,8,8,8)"]


def run(*command, cwd=None, status=0, **variables):
    environment = os.environ | dict(
        PYTHONPATH=str(ROOT), PYTHON=sys.executable, OMP_NUM_THREADS="1"
    )
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert result.returncode == status, result.stdout[-5000:]
    return result.stdout


def arm_plugin(*arguments, **kwargs):
    return run(sys.executable, "-m", "arm_plugin", *arguments, **kwargs)


def figures(output):
    """The table that `arm-plugin test` ends with."""
    return {name: float(value) for name, value in re.findall(r"^([\w/]+) +([\d.]+)$", output, re.M)}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])
