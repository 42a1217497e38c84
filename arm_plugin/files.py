"""Writing that a kill or a full disk cannot leave half done, and that spares a command's inputs."""

import csv
import errno
import io
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from arm_plugin.errors import UsageError

_FORMULA = re.compile(r"[\t\r]|\s*[=+@-]")


def write_whole(path: str | Path, content: bytes) -> None:
    """Afterwards `path` holds all of `content`, or what it held before. Links are followed."""
    with writing(path) as file:
        file.write(content)


@contextmanager
def writing(path: str | Path) -> Iterator[BinaryIO]:
    """The same for content that comes piece by piece."""
    real = _followed(path)
    partial = real.with_name(f".{real.name}.partial")
    try:
        if _is_stream(Path(path)):
            with Path(path).open("wb") as file:
                yield file
            return
        real.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if os.path.lexists(real):
                shutil.copymode(real, partial)
            partial.replace(real)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        if error.errno is None or error.errno == errno.EPIPE:  # the caller's, and not this file's
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def csv_line(cells: Iterable[object]) -> bytes:
    """One row in UTF-8. Text that a spreadsheet would run as a formula gets an apostrophe."""
    line = io.StringIO()
    csv.writer(line).writerow(
        f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in cells
    )
    return line.getvalue().encode(errors="backslashreplace")


def printable(text: str) -> str:
    """A file's name must not reach the terminal as a control sequence."""
    return "".join(character if character.isprintable() else "?" for character in text)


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
