"""No command overwrites its own input or its other output, and links are followed."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest

from arm_plugin import audit
from arm_plugin.errors import UsageError
from arm_plugin.files import write_whole
from tests.test_stored import FOLDER
from tests.training.commands import command, contents

AUDIT = "audit model.safetensors --limit 1 --no-ood --delta-images 0"


@pytest.fixture(autouse=True)
def files(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FOLDER / "last.safetensors", "model.safetensors")
    for place in ("coco/val2017", "flat/val", "c/fog/1/0"):
        shutil.copytree(folders / "val/red", place)
    images = [dict(id=1, file_name="0.png")]
    coco = json.dumps(dict(images=images, annotations=[], categories=[]))
    write_whole("coco/annotations/instances_val2017.json", coco.encode())
    write_whole("flat/meta/val.txt", b"0.png 1")
    Path("names.txt").write_text("a\nb")
    Path("base.py").write_text(command("config", "digits/swin-arm"))
    Path("mine.py").write_text("_base_ = 'base.py'")
    Path("link.json").symlink_to("model.safetensors")
    Path("link.onnx").symlink_to("model.safetensors")
    os.link("model.safetensors", "twin.safetensors")


@pytest.mark.parametrize(
    "words",
    [
        f"{AUDIT} --json model.safetensors",
        f"{AUDIT} --html coco/../model.safetensors",
        f"{AUDIT} --json link.json",
        f"{AUDIT} --json twin.safetensors",
        f"{AUDIT} --images coco --json coco/annotations/instances_val2017.json",
        f"{AUDIT} --images flat --json flat/meta/val.txt",
        f"{AUDIT} --images flat/val --html flat/val/2.png",
        f"{AUDIT} --classes names.txt --json names.txt",
        f"{AUDIT} --corruptions c --json c/fog/1/0/0.png",
        f"{AUDIT} --json new --html ./new",
        "audit mine.py --json mine.py",
        "audit mine.py --json base.py",
        "convert model.safetensors twin.safetensors --to timm",
        "export model.safetensors link.onnx",
    ],
)
def test_it_is_refused_before_anything_is_written(words, tmp_path):
    if words.startswith("export"):
        pytest.importorskip("onnxruntime")
    before = contents(tmp_path)
    (line,) = command(*words.split(), status=1).splitlines()
    assert ("would overwrite" in line or "same file" in line) and contents(tmp_path) == before


def test_a_report_in_python_spares_its_inputs_too():
    report = audit("model.safetensors", "flat", limit=1, ood=False)
    for save, path in ((report.save_json, "link.json"), (report.save_html, "flat/meta/val.txt")):
        with pytest.raises(UsageError, match="would overwrite"):
            save(path)


def test_links_and_pipes_are_written_through():
    write_whole("store/old.json", b"old")
    Path("store/old.json").chmod(0o600)
    Path("a.json").symlink_to("store/old.json")
    Path("a.html").symlink_to("store/new.html")
    command(*AUDIT.split(), "--json", "a.json", "--html", "a.html")
    assert Path("a.json").is_symlink() and Path("a.html").is_symlink()
    assert json.loads(Path("store/old.json").read_text())["format"] == 1
    assert Path("store/old.json").stat().st_mode & 0o777 == 0o600
    assert Path("store/new.html").stat().st_size > 1000

    os.mkfifo("pipe")
    threading.Thread(target=write_whole, args=("pipe", b"through"), daemon=True).start()
    assert Path("pipe").read_bytes() == b"through" and Path("pipe").is_fifo()
    Path("loop").symlink_to("loop")
    assert "Cannot write to loop" in command(*AUDIT.split(), "--json", "loop", status=1)
