"""Reads and writes weight files. Reading runs no code from the file."""

import ast
import json
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from arm_plugin.errors import CheckpointError
from arm_plugin.files import write_whole
from arm_plugin.models import layouts

FORMAT = 1
_CONTAINER_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model")  # timm's order
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+|(?<=\.)_orig_mod\.")


class _Ignored:
    """Stands in for every object that is not a tensor, such as mmengine's `HistoryBuffer`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _ignore(self, *args: Any, **kwargs: Any) -> "_Ignored":
        return self

    __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _TensorUnpickler(pickle.Unpickler):
    """`weights_only=True` refuses mmengine's files, and torch 2.1 has no way to allow them."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, size, stride, *_: torch._utils._rebuild_tensor_v2(
                storage, offset, size, stride, False, OrderedDict()
            )
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda data, *_: data
        return type("Ignored", (_Ignored,), {})


_TENSORS_ONLY = SimpleNamespace(
    __name__=__name__,
    Unpickler=_TensorUnpickler,
    load=lambda file, **kwargs: _TensorUnpickler(file, **kwargs).load(),
)


def read_weights(path: str | Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file or a torch checkpoint, without DDP or compile prefixes."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise CheckpointError(f"There is no checkpoint file at {path}.")
    try:
        content = _read(path)
    except Exception as error:  # a damaged file fails in many ways, by where the damage is
        raise CheckpointError(
            f"{path} is cut short, damaged or not a checkpoint ({error}). {_first_impression(path)}"
        ) from error
    if not (weights := bare_weights(content)):
        raise CheckpointError(f"{path} holds no state dict. Save model.state_dict(), not a model.")
    return weights


def bare_weights(content: Any) -> dict[str, Tensor]:
    """Out of a training checkpoint, and without the names that DDP and torch.compile add."""
    for key in _CONTAINER_KEYS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    return {
        _WRAPPERS.sub("", key): value
        for key, value in (content.items() if isinstance(content, Mapping) else ())
        if isinstance(key, str) and isinstance(value, Tensor)
    }


def read_about(path: str | Path) -> dict[str, Any]:
    """What a readable checkpoint from `arm-plugin train` says of its model. Empty for others."""
    path = Path(path).expanduser()
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {}).get("arm_plugin", "{}"))
        if about.get("format", FORMAT) > FORMAT:
            raise CheckpointError(f"{path} has format {about['format']}. Upgrade arm-plugin.")
        return about
    meta = _read(path).get("meta")
    if not isinstance(meta, Mapping) or "TimmClassifier" not in str(meta.get("cfg")):
        return {}
    lines = [line for line in ast.parse(meta["cfg"]).body if isinstance(line, ast.Assign)]
    config = {ast.unparse(line.targets[0]): _literal(line.value) for line in lines}
    about = {"model": config["model"]["backbone"], **meta.get("dataset_meta", {})}
    if config.get("val_dataloader"):
        about["transform"] = config["val_dataloader"]["dataset"]["transform"]
    return about


def _literal(node: ast.expr) -> Any:
    """A value of the config that mmengine stores as Python source, read without running it."""
    if isinstance(node, ast.Call):
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(item) for item in node.elts]
    try:
        return ast.literal_eval(node)
    except ValueError:
        return None


def _read(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            # torch.load would hand such an archive to the TorchScript interpreter.
            if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript program")
    return torch.load(path, "cpu", pickle_module=_TENSORS_ONLY, weights_only=False)


def _first_impression(path: Path) -> str:
    """Both formats store their keys as text, before the tensors."""
    with path.open("rb") as file:
        start = file.read(1 << 20)
    keys = [word.decode() for word in re.findall(rb"[\w.]{8,}", start)]
    return f"Its start seems to hold {layouts.describe(keys)}."


def write_weights(
    path: str | Path, weights: Mapping[str, Tensor], about: Mapping[str, Any]
) -> None:
    """Write safetensors. `about` goes into the header's "arm_plugin" entry, as JSON."""
    tensors = {key: value.detach().cpu().contiguous() for key, value in weights.items()}
    header = {"format": "pt", "arm_plugin": json.dumps({"format": FORMAT, **about}, default=repr)}
    write_whole(path, safetensors.torch.save(tensors, header))
