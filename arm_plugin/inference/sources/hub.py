"""The files of a Hugging Face repository, or of a folder laid out as one."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from arm_plugin.errors import CheckpointError, first_line


def fetch(place: str, *names: str) -> Path:
    """The first of the files that is there. A repository's name may end in @revision."""
    folder, errors = Path(place).expanduser(), []
    for name in names:
        if folder.is_dir():
            if (folder / name).is_file():
                return folder / name
            continue
        repository, _, revision = place.partition("@")
        try:
            return Path(hf_hub_download(repository, name, revision=revision or None))
        except Exception as error:  # each release of the hub's client has error types of its own
            errors.append(error)
    if not errors:
        raise CheckpointError(f"{place} is no model's folder: it has no {' and no '.join(names)}.")
    raise CheckpointError(
        f"{place} is no file or folder here, and the Hugging Face hub does not give its {names[0]} "
        f"({first_line(errors[0])})."
    ) from errors[0]


def read_config(place: str) -> dict[str, Any]:
    try:
        return dict(json.loads(fetch(place, "config.json").read_bytes()))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"The config.json of {place} is damaged ({error}).") from error
