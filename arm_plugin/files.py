"""Writing that a kill or a full disk cannot leave half done."""

import os
from pathlib import Path


def write_whole(path: str | Path, content: bytes) -> None:
    """Afterwards `path` holds all of `content`, or what it held before."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
