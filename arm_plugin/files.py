"""Writing that a kill or a full disk cannot leave half done, and that spares a command's inputs."""

import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from arm_plugin.errors import UsageError


def write_whole(path: str | Path, content: bytes) -> None:
    """Afterwards `path` holds all of `content`, or what it held before. Links are followed."""
    try:
        if _is_stream(Path(path)):
            Path(path).write_bytes(content)
        else:
            _replace(_followed(path), content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if os.path.lexists(path):
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _followed(path: str | Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises RuntimeError on a loop of links


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo()


def check_writable(path: Path) -> None:
    """Before a long run, whose result would otherwise be lost."""
    if _is_stream(path):
        return
    real = _followed(path)
    folder = next((parent for parent in real.parents if parent.exists()), real)
    if real.is_dir() or real.is_symlink() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise PermissionError(f"Cannot write to {path}.")


def is_same_file(first: str | Path, second: str | Path) -> bool:
    """By any spelling or link, whether or not the file exists yet."""
    try:
        return Path(first).samefile(second)
    except OSError:
        return _followed(first) == _followed(second)


def check_outputs(outputs: Mapping[str, str | Path | None], inputs: Iterable[str | Path]) -> None:
    """Refuse outputs, given by their roles, that would replace an input or each other."""
    files: dict[str, Path] = {}
    for role, path in ((role, Path(path)) for role, path in outputs.items() if path):
        check_writable(path)
        if twin := next((name for name in files if is_same_file(files[name], path)), None):
            raise UsageError(f"{twin} and {role} are the same file, {path}. Name two files.")
        if not _is_stream(path):
            files[role] = path
    existing = {role: path for role, path in files.items() if path.exists()}
    for source in inputs if existing else ():  # listing the inputs can take a while
        for role, path in existing.items():
            if is_same_file(path, Path(source).expanduser()):
                raise UsageError(
                    f"{role} {path} is the source itself: it would overwrite {source}, which this "
                    "command reads. Name another file."
                )
