"""Starts a training or test run as OpenMMLab's tools do, on GPUs or on CPUs."""

import gc
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.model import BaseModule
from mmengine.runner import Runner
from timm.utils import unwrap_model

from arm_plugin.errors import UsageError
from arm_plugin.models.creation import architecture
from arm_plugin.models.loading import load_exactly
from arm_plugin.models.weights import read_weights
from arm_plugin.training import dense
from arm_plugin.training.config import import_modules, sections

_SIGNS_OF_A_RUN = ("last_checkpoint", "epoch_*.pth", "iter_*.pth")


def train(
    config: Config,
    work_dir: str | None = None,
    launcher: str = "none",
    resume: str | None = None,
    amp: bool = False,
    auto_scale_lr: bool = False,
) -> Path:
    """Train, and return the folder of the results. `resume` is a checkpoint or "auto"."""
    _place(config, work_dir)
    if amp:
        dense.check_amp(config)
        on_cpu = get_device() == "cpu"
        config.optim_wrapper.type = "CpuAmpOptimWrapper" if on_cpu else "AmpOptimWrapper"
    if auto_scale_lr:
        if "base_batch_size" not in config.get("auto_scale_lr", {}):
            raise UsageError("--auto-scale-lr needs auto_scale_lr.base_batch_size in the config.")
        config.auto_scale_lr.enable = True
    if resume is not None:
        _resume(config, resume)
    import_modules(config)
    dense.check_classes(config, "train")
    dense.check_classes(config, "val")
    with _runner(config, launcher) as runner:
        dense.check_batch(runner)
        backbone = getattr(unwrap_model(runner.model), "backbone", None)
        if config.get("resume") and isinstance(backbone, BaseModule):
            backbone._is_init = True  # no download of weights that the checkpoint replaces
        loader = runner.train_dataloader
        if len(loader) == 0:
            raise UsageError(
                f"{len(loader.dataset)} training images do not fill one batch of "
                f"{loader.batch_size} on each of {runner.world_size} ranks. Lower it with "
                "--cfg-options train_dataloader.batch_size=N."
            )
        runner.train()
    return Path(config.work_dir)


def test(
    config: Config,
    checkpoint: str,
    work_dir: str | None = None,
    launcher: str = "none",
    amp: bool = False,
    tta: bool = False,
    show_dir: str | None = None,
) -> dict[str, float]:
    _place(config, work_dir)
    weights = read_weights(checkpoint)
    config.load_from, config.resume = None, False
    if "backbone" in config.model:  # no download of weights that we replace
        config.model.backbone = architecture(config.model.backbone)
    if amp:
        dense.check_amp(config)
        config.test_cfg.fp16 = True
    import_modules(config)
    dense.check_classes(config, "test")
    if tta:
        dense.add_tta(config)
    if show_dir is not None:
        dense.draw_predictions(config, show_dir)
    with _runner(config, launcher) as runner:
        load_exactly(unwrap_model(runner.model), weights, checkpoint)
        return runner.test()


def _place(config: Config, work_dir: str | None) -> None:
    source = Path(config.filename)
    config.work_dir = work_dir or config.get("work_dir") or f"work_dirs/{source.stem}"
    # mmengine writes the resolved config into the work directory under the source's name.
    if Path(config.work_dir, source.name).resolve() == source.resolve():
        backup = source.with_suffix(".py.orig")
        if not backup.exists():
            shutil.copy(source, backup)


def _resume(config: Config, checkpoint: str) -> None:
    if checkpoint != "auto":
        if checkpoint.endswith(".safetensors"):
            raise UsageError(
                f"{checkpoint} holds no optimiser state. Resume from a .pth file, or start from "
                f"these weights with --cfg-options load_from={checkpoint}"
            )
        read_weights(checkpoint)  # names a missing or damaged file before anything starts
        config.resume, config.load_from = True, checkpoint
    elif any(any(Path(config.work_dir).glob(name)) for name in _SIGNS_OF_A_RUN):
        config.resume, config.load_from = True, None
    # With nothing saved yet the run starts as configured, from its `load_from` if it has one.


@contextmanager
def _runner(config: Config, launcher: str) -> Iterator[Runner]:
    if launcher == "none" and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UsageError("Several ranks would each train alone. Add --launcher pytorch.")
    config.launcher = launcher
    if launcher != "none" and get_device() == "cpu":
        _start_cpu_ranks(config, launcher)
    runner = Runner.from_cfg(config)
    yield runner
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.barrier()
        # The wrapper would keep the group's threads alive, and they can abort Python's exit.
        runner.model = unwrap_model(runner.model)
        gc.collect()
        torch.distributed.destroy_process_group()


def _start_cpu_ranks(config: Config, launcher: str) -> None:
    """mmengine's launchers, its default wrapper and SyncBN assume CUDA."""
    if launcher != "pytorch":
        raise UsageError(f"--launcher {launcher} needs GPUs. CPU ranks run under torchrun.")
    torch.distributed.init_process_group("gloo")
    for section in sections(config.model):
        if section.get("type") == "SyncBN":
            section["type"] = "BN"
    config.model_wrapper_cfg = dict(
        type="MMDistributedDataParallel",
        device_ids=None,
        broadcast_buffers=False,
        find_unused_parameters=config.get("find_unused_parameters", False),
    )
