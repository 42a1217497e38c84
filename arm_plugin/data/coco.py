"""COCO annotation files as labelling tools write them, in the one form that pycocotools needs."""

import json
import unicodedata
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Any

from arm_plugin.errors import UsageError


def read_coco(path: Path) -> tuple[dict[str, Any], list[str]]:
    """The file's boxes, with its images numbered from 1, and notes on what was left out."""
    try:
        content = json.loads(path.read_bytes())
        if lacking := [k for k in ("images", "annotations", "categories") if k not in content]:
            raise ValueError(f"it has no {' and no '.join(lacking)}")
        return _tidy(content)
    except KeyError as error:
        raise UsageError(
            f"{path} is not a COCO annotation file: an entry lacks {error}."
        ) from error
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is not a COCO annotation file: {error}.") from error


def _tidy(content: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    # Tools write an id as a number in one place and as text in another.
    ids = [str(image["id"]) for image in content["images"]]
    if repeated := [key for key, count in Counter(ids).items() if count > 1]:
        raise ValueError(f"several images have the id {repeated[0]}")
    numbers = {key: number for number, key in enumerate(ids, 1)}
    images = [
        dict(id=number, file_name=image["file_name"].replace("\\", "/"))
        for number, image in enumerate(content["images"], 1)
    ]
    categories = [dict(id=int(each["id"]), name=each["name"]) for each in content["categories"]]
    known = {category["id"] for category in categories}
    annotations, left_out = [], Counter[str]()
    for each in content["annotations"]:
        if not each.get("bbox"):
            left_out["have no bbox"] += 1
        elif str(each["image_id"]) not in numbers:
            left_out["are for an image_id that the file does not list"] += 1
        elif int(each["category_id"]) not in known:
            left_out["have a category_id that the file does not list"] += 1
        else:
            left, top, width, height = map(float, each["bbox"])
            annotations.append(
                dict(
                    image_id=numbers[str(each["image_id"])],
                    category_id=int(each["category_id"]),
                    bbox=[left, top, width, height],
                    iscrowd=int(each.get("iscrowd") or 0),
                )
            )
    notes = [f"ΔAP leaves out annotations that {why}: {n:,}." for why, n in left_out.items()]
    if not annotations:
        notes.append("There is no ΔAP, because the annotation file holds no box.")
    return dict(images=images, annotations=annotations, categories=categories), notes


def find_files(path: Path, names: list[str]) -> tuple[Path, list[Path | None]]:
    """The folder of an annotation file's images, and each of them if it is there."""
    split = path.stem.removeprefix("instances_")
    folders = [path.parent.parent / split, path.parent / split, path.parent / "images", path.parent]
    # An export may keep the folders of the machine that it was made on.
    bare = [PurePosixPath(name).name for name in names]
    for spellings in (names, bare) if len(set(bare)) == len(bare) else (names,):
        for folder in folders:
            if any(files := [_find(folder, name) for name in spellings]):
                return folder, files
    raise UsageError(f"The images of {path} are in none of {', '.join(map(str, folders))}.")


def _find(folder: Path, name: str) -> Path | None:
    for spelling in (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))):
        if (folder / spelling).is_file():
            return folder / spelling
    return None
