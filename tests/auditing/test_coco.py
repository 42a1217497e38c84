"""COCO files as labelling tools write them give the figures of a clean one."""

import json
import unicodedata

import pytest

from arm_plugin import audit
from arm_plugin.errors import UsageError
from tests.auditing import known

CLASSES = ["rond", "carré"]
FIGURES = dict(ap=1, best=1, worst=0.3, value=0.7)  # an IoU of 10/16 passes 3 of 10 thresholds


@pytest.fixture
def content(tmp_path):
    images = known.squares(3)
    names = [f"été {index}.png" for index in range(3)]
    known.save(images, tmp_path / "images", names)
    return dict(
        images=[dict(id=index + 1, file_name=name) for index, name in enumerate(names)],
        annotations=[
            dict(id=index + 1, image_id=index + 1, category_id=2, bbox=[*corner, 13, 13])
            for index, corner in enumerate((known.centres(images) - 6).tolist())
        ],
        categories=[dict(id=1, name="rond"), dict(id=2, name="carré")],
    )


def run(content, folder, classes=CLASSES, encoding="utf-8", newline="\n"):
    text = json.dumps(content, indent=1, ensure_ascii=False)
    (folder / "labels.json").write_text(text, encoding, newline=newline)
    return audit(known.phase_detector, folder / "labels.json", classes=classes).to_dict()


def each(content, part, **changes):
    for entry in content[part]:
        entry.update({key: change(entry.get(key)) for key, change in changes.items()})


def renumber(content, change):
    for part in ("images", "categories"):
        each(content, part, id=change)
    each(content, "annotations", id=change, image_id=change, category_id=change)


def decompose(content):
    each(content, "images", file_name=lambda name: unicodedata.normalize("NFD", name))
    each(content, "categories", name=lambda name: unicodedata.normalize("NFD", name))


FORMS = {
    "ids from 0": lambda c: renumber(c, lambda key: key - 1),
    "ids with gaps": lambda c: renumber(c, lambda key: 1000 - 7 * key),
    "ids as text": lambda c: renumber(c, str),
    "ids as text in one place": lambda c: each(c, "annotations", image_id=str),
    "one annotation id": lambda c: each(c, "annotations", id=lambda _: 0),
    "boxes as text": lambda c: each(c, "annotations", bbox=lambda box: list(map(str, box))),
    "empty fields": lambda c: each(
        c, "annotations", iscrowd=lambda _: None, area=lambda _: None, segmentation=lambda _: []
    ),
    "decomposed accents": decompose,
    "backslashes": lambda c: each(c, "images", file_name=lambda name: f"images\\{name}"),
    "another machine": lambda c: each(c, "images", file_name=lambda name: f"C:\\Users\\{name}"),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_spellings(form, content, tmp_path):
    FORMS[form](content)
    report = run(content, tmp_path)
    assert report["models"][0]["delta_ap"] == pytest.approx(FIGURES)
    assert report["images"]["count"] == 3 and report["models"][0]["notes"] == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows(encoding, content, tmp_path):
    report = run(content, tmp_path, encoding=encoding, newline="\r\n")
    assert report["models"][0]["delta_ap"] == pytest.approx(FIGURES)


def test_a_detection_in_an_image_without_objects_is_false(content, tmp_path):
    del content["annotations"][0]
    report = run(content, tmp_path)
    # Of three detections with one score, the first is the false one.
    assert report["images"]["count"] == 3
    assert report["models"][0]["delta_ap"]["ap"] == pytest.approx(2 / 3)


def test_what_is_missing_is_said(content, tmp_path):
    first = content["annotations"][0]
    content["annotations"] += [
        first | dict(bbox=[]),
        first | dict(image_id=9),
        first | dict(category_id=9),
    ]
    report = run(content, tmp_path)
    assert report["models"][0]["delta_ap"] == pytest.approx(FIGURES)
    for cause in ("no bbox: 1", "an image_id", "a category_id"):
        assert cause in " ".join(report["notes"])

    first["category_id"] = 1
    assert (
        "no class for rond" in run(content, tmp_path, ["round", "carré"])["models"][0]["notes"][0]
    )
    renumber(content, lambda key: key + 5)
    assert "labels 1 are no category ids" in run(content, tmp_path, None)["models"][0]["notes"][0]
    content["annotations"] = []
    assert "holds no box" in " ".join(run(content, tmp_path)["notes"])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda c: c.pop("categories"), "it has no categories"),
        (lambda c: c["images"][0].pop("file_name"), "an entry lacks 'file_name'"),
        (lambda c: each(c, "images", id=lambda _: 4), "several images have the id 4"),
    ],
)
def test_an_unusable_file_names_its_fault(damage, cause, content, tmp_path):
    damage(content)
    with pytest.raises(UsageError, match=cause):
        run(content, tmp_path)
