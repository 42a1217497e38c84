"""Streams a model's answers to the terminal and into files."""

import io
import json
import os
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from arm_plugin.data.collection import Collection, Sample
from arm_plugin.errors import UsageError
from arm_plugin.files import check_outputs, csv_line, is_same_file, printable, write_whole, writing
from arm_plugin.inference import Predictor
from arm_plugin.inference.drawing import draw
from arm_plugin.inference.probing import probe
from arm_plugin.inference.streaming import from_first_readable, stream
from arm_plugin.predicting import formats
from arm_plugin.version import __version__


def drawing_files(samples: list[Sample], folder: str | Path, others: Any = ()) -> dict[str, Path]:
    """A PNG for each image, in the same subfolders. None may replace an image or `others`."""
    paths = {sample.name: Path(sample.name).absolute() for sample in samples}
    paths = {name: Path(os.path.normpath(path)) for name, path in paths.items()}
    root, folder = Path(os.path.commonpath([p.parent for p in paths.values()])), Path(folder)
    if any(is_same_file(folder, parent) for parent in {root, *(p.parent for p in paths.values())}):
        raise UsageError(f"--show-dir {folder} holds the images. Name another folder.")
    stems = Counter(str(path.with_suffix("")).lower() for path in paths.values())
    files = {}
    for name, path in paths.items():
        is_alone = stems[str(path.with_suffix("")).lower()] == 1
        files[name] = folder / path.relative_to(root).with_suffix(
            path.suffix * (not is_alone) + ".png"
        )
    kept = {os.path.realpath(each) for each in (*paths.values(), *filter(None, others))}
    for file in files.values():
        if os.path.realpath(file) in kept:
            raise UsageError(f"--show-dir would overwrite {file}. Name another folder.")
    check_outputs({"--show-dir": next(iter(files.values()))}, ())
    return files


def predict(
    predictor: Predictor,
    collection: Collection,
    csv: str | None = None,
    json_file: str | None = None,
    drawings: dict[str, Path] | None = None,
    **options: Any,
) -> list[str]:
    """Print each answer, and return what else the user should know. `options` are `stream`'s."""
    skipped = collection.skipped
    samples = from_first_readable(collection.samples, skipped)
    probe(predictor, samples)
    answers = stream(predictor, samples, skipped=skipped, **options)
    with ExitStack() as stack:
        table, document = (path and stack.enter_context(writing(path)) for path in (csv, json_file))
        if table:
            table.write(csv_line(formats.heading(predictor.task)))
        if document:
            document.write(b'{"results": [')
        bar = stack.enter_context(
            tqdm(answers, total=len(samples), unit="image", leave=False, disable=None)
        )
        for count, (result, picture) in enumerate(bar):
            bar.write(printable(formats.line(result)), sys.stdout)
            if table:
                table.writelines(map(csv_line, formats.rows(result)))
            if document:
                document.write(b",\n"[count == 0 :] + json.dumps(formats.as_json(result)).encode())
            if drawings:
                content = io.BytesIO()
                draw(result, picture).save(content, "PNG", compress_level=1)
                write_whole(drawings[result.file], content.getvalue())
        notes = ["It has no trained weights."] * (predictor.weights == "untrained")
        notes += [*predictor.notes, *collection.remarks]
        if document:
            rest = json.dumps(_about(predictor, skipped, notes), indent=1)
            document.write(b"\n]," + rest.removeprefix("{").encode() + b"\n")
    return [*notes, *(f"Skipped: {reason}" for reason in skipped.values())]


def _about(predictor: Predictor, skipped: dict[str, str], notes: list[str]) -> dict[str, Any]:
    return {
        "format": formats.FORMAT,
        "model": predictor.name,
        "task": predictor.task,
        "preprocessing": predictor.preprocessing.to_dict(),
        "skipped": [{"name": name, "reason": reason} for name, reason in skipped.items()],
        "notes": notes,
        "version": __version__,
        "classes": predictor.classes,
    }
