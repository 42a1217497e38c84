"""The folders of ImageNet-C."""

from collections.abc import Iterable
from pathlib import Path

from arm_plugin.errors import UsageError

SEVERITIES = range(1, 6)


def find_corruptions(root: Path, names: Iterable[str]) -> dict[str, Path]:
    """The folder of each of these corruptions that is there, with a folder for each severity."""
    folders = {
        folder.name: folder for folder in [*root.glob("*/*"), *root.glob("*")] if folder.is_dir()
    }
    found = {name: folders[name] for name in names if name in folders}
    if not found:
        raise UsageError(f"{root} is no ImageNet-C folder: it needs <corruption>/<1..5>/<class>/.")
    for folder in found.values():
        if lacking := [str(level) for level in SEVERITIES if not (folder / str(level)).is_dir()]:
            raise UsageError(
                f"{folder} lacks severity {', '.join(lacking)}. An error needs all five."
            )
    return found
