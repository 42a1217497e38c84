"""A full disk or Ctrl-C leaves the earlier file, whichever command writes."""

import errno
import os

import pytest
import timm
import torch
from safetensors.torch import save_file

from arm_plugin.cli.main import main
from tests.models.small import RESNET

AUDIT = "audit resnet20_cifar --limit 1 --no-ood --delta-images 0"
COMMANDS = {
    "out.pth": "convert stock.safetensors out.pth --to mmdet",
    "out.safetensors": "convert stock.safetensors out.safetensors --to timm",
    "out.json": f"{AUDIT} --json out.json",
    "out.html": f"{AUDIT} --html out.html",
    "out.onnx": "export test_vit --untrained out.onnx",
    "last.safetensors": "train --work-dir . --cfg-options train_cfg.max_epochs=1",
}
FAULTS = {1: OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), 130: KeyboardInterrupt()}


@pytest.mark.slow
@pytest.mark.parametrize("status", FAULTS)
@pytest.mark.parametrize("target", COMMANDS)
def test_the_earlier_file_stays(target, status, tmp_path, monkeypatch, capsys):
    if target.endswith(".onnx"):
        pytest.importorskip("onnxruntime")
        if torch.__version__ < "2.6":
            pytest.skip("export needs torch 2.6")
    monkeypatch.chdir(tmp_path)
    save_file(timm.create_model("resnet18", **RESNET).state_dict(), "stock.safetensors")
    (tmp_path / target).write_bytes(b"earlier")

    def fail(descriptor):  # after the bytes are written, which is the latest that a disk can object
        raise FAULTS[status]

    monkeypatch.setattr(os, "fsync", fail)
    assert main(COMMANDS[target].split()) == status
    named = "swin-arm.py" if target == "last.safetensors" else target  # what a run writes first
    message = capsys.readouterr().err.splitlines()[-1]
    assert "interrupted" in message or ("No space left" in message and named in message)
    (kept,) = tmp_path.glob(f"run_*/{target}" if target == "last.safetensors" else target)
    assert kept.read_bytes() == b"earlier"
    assert not [*tmp_path.glob(".*partial"), *tmp_path.glob("epoch_*")]
