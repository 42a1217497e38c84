"""The tools that measure. No time is compared here."""

import importlib

import pytest
from torch import nn

from tests.training.commands import ROOT


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module


def test_operations_are_launches_and_not_views(tool):
    count = tool("benchmark_steps").operations
    conv, shape = nn.Conv2d(3, 2, 1, bias=False), (1, 4, 4)
    plain = count(conv, shape)
    assert count(nn.Sequential(conv, nn.Flatten()), shape) == plain
    assert count(nn.Sequential(conv, nn.ReLU()), shape) == plain + 2


@pytest.mark.parametrize(
    ("ending", "status"),
    [("", "passed"), ("exit(1)", "failed"), ("import time; time.sleep(60)", "out of time")],
)
def test_a_gpu_stage_keeps_its_rows_however_it_ends(tool, ending, status, tmp_path):
    check, result = tool("gpu_check"), tmp_path / "result"
    script = f"print([1], file=open({str(result)!r}, 'w'), flush=True); print('why', flush=True)"
    stage = check.Stage("any", 0, ["-c", f"{script}; {ending}"])
    found = check.run(stage, 2 if "sleep" in ending else 60, result, tmp_path)
    assert (found["status"], found["result"]) == (status, [1])
    assert found.get("output") == (None if status == "passed" else "why\n")
