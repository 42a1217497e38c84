"""Writes a classifier as ONNX, once ONNX Runtime has given the same answers."""

import copy
import importlib
import json
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from timm.data import resolve_data_config
from torch import Tensor, nn

from arm_plugin.errors import UsageError, check_integer
from arm_plugin.files import check_outputs, check_writable, write_whole
from arm_plugin.inference.timm_models import load_classifier
from arm_plugin.layers.lock import GridLock

_TOLERANCE = 1e-4  # of the largest logit
_LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the graph


def export_named(
    name: str,
    path: str | Path,
    size: int | None = None,
    lock: bool = False,
    pretrained: bool = True,
) -> list[str]:
    """Export a timm name or a checkpoint, and return what the user should know."""
    _check_setup(Path(path))
    check_outputs({"The target": path}, [name])
    model, about = load_classifier(name, pretrained)
    config = resolve_data_config(model=model) | about["transform"]
    if size is not None:
        check_integer("size", size, 8, 4096)
    sides = size or config["input_size"]
    channels = next((m.in_channels for m in model.modules() if isinstance(m, nn.Conv2d)), 3)
    shape = (channels, *((sides, sides) if isinstance(sides, int) else sides[-2:]))
    described = {key: config[key] for key in ("mean", "std", "crop_pct", "interpolation")}
    if about.get("classes"):
        described["classes"] = about["classes"]
    notes = export(GridLock(model) if lock else model, path, shape, described)
    notes.append(f"Normalise RGB from 0 to 1 with mean {config['mean']} and std {config['std']}.")
    return [*about["notes"], *["It has no trained weights."] * (not about["trained"]), *notes]


def export(
    model: nn.Module,
    path: str | Path,
    input_size: tuple[int, ...],
    metadata: Mapping[str, Any] | None = None,
) -> list[str]:
    """Write a model from (B, *input_size) pictures to one tensor. The batch size stays free."""
    _check_setup(Path(path))
    model = copy.deepcopy(model).cpu().float().eval()
    if sum(value.nbytes for value in model.state_dict().values()) > _LARGEST_FILE:
        raise UsageError("This model is larger than the 2 GB that one ONNX file holds.")
    pictures = _pictures(input_size)
    try:
        with torch.no_grad():
            expected = model(pictures)
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"The model does not take {input_size} pictures: {error}") from error
    if not isinstance(expected, Tensor) or not expected.isfinite().all():
        raise UsageError("Only a model that returns one tensor of finite values can be exported.")
    proto = _to_onnx(model, pictures[:2])
    for key, value in (metadata or {}).items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    content = proto.SerializeToString()
    notes = _check(content, pictures, expected.double())
    write_whole(path, content)
    sides = ", ".join(map(str, input_size))
    return [*notes, f"Wrote {path}, which takes float32 `images` of shape (batch, {sides})."]


def _check_setup(path: Path) -> None:
    if path.suffix != ".onnx":
        raise UsageError(f"{path} must end in .onnx.")
    check_writable(path)
    if torch.__version__ < "2.6":  # compares as a version
        raise UsageError(f"Export needs torch 2.6 or later, and this is {torch.__version__}.")
    for package in ("onnx", "onnxscript", "onnxruntime"):
        importlib.import_module(package)


def _pictures(size: tuple[int, ...]) -> Tensor:
    """Noise and two of its circular shifts; then the same for a picture whose phases all tie."""
    noise = torch.randn(size, generator=torch.Generator().manual_seed(0))
    enlarged = noise.repeat_interleave(2, 1).repeat_interleave(2, 2)[:, : size[1], : size[2]]
    shifts = [(0, 0), (1, 2), (11, 5)]
    return torch.stack([each.roll(shift, (1, 2)) for each in (noise, enlarged) for shift in shifts])


def _to_onnx(model: nn.Module, example: Tensor) -> Any:
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")  # torch's own, about its internals
            program: Any = torch.onnx.export(
                model,
                (example,),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        lines = str(error.__cause__ or error).strip().splitlines()
        cause = " ".join(lines[: 2 if lines[0].endswith(":") else 1])
        raise UsageError(f"torch cannot export this model: {cause}") from error
    finally:
        exporter_log.setLevel(level)
    proto = program.model_proto
    graph = proto.graph
    symbol = graph.input[0].type.tensor_type.shape.dim[0].dim_param
    for value in (*graph.input, *graph.output, *graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if symbol and axis.dim_param == symbol:
                axis.dim_param = "batch"
    return proto


def _check(content: bytes, pictures: Tensor, expected: Tensor) -> list[str]:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    batches = (session.run(None, {"images": part.numpy()})[0] for part in pictures.split([1, 5]))
    found = torch.cat([torch.from_numpy(batch) for batch in batches]).double()
    limit = _TOLERANCE * expected.abs().max()
    error = (found - expected).abs().max()
    if not error <= limit:
        raise UsageError(
            f"ONNX Runtime's outputs differ from PyTorch's by {error:.1e}, where up to {limit:.1e} "
            "is rounding. Nothing was written."
        )
    notes = [f"ONNX Runtime agrees with PyTorch to {error:.1e}, in batches of 1 and 5."]
    shifted = found.unflatten(0, (2, 3))
    change, spread = (shifted - shifted[:, :1]).abs().max(), (found[0] - found[3]).abs().max()
    if change <= min(limit, 1e-3 * spread) and limit < spread:
        notes.append(f"It is invariant: circular shifts change its outputs by {change:.1e}.")
    return notes
