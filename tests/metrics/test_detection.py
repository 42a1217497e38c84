import itertools

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from arm_plugin.metrics import delta_ap
from arm_plugin.metrics.dense import Detections, compare_boxes, same_pixels


def detections(*rows):
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].long())


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([(10, 10, 30, 30, 0.9, 1)], [(18, 10, 38, 30, 0.1, 1)], [True]),
        ([(10, 10, 30, 30, 0.9, 1)], [(18, 10, 38, 30, 0.9, 2)], [False, False]),
        ([(10, 10, 30, 30, 0.9, 1)], [(20, 10, 40, 30, 0.9, 1)], [False, False]),
        ([], [(18, 10, 38, 30, 0.9, 1)], [False]),
        ([(70, 10, 100, 30, 0.9, 1)], [(78, 10, 100, 30, 0.9, 1)], [True, True]),
        ([(91, 10, 100, 30, 0.9, 1)], [(0, 10, 9, 30, 0.9, 1)], []),
    ],
    ids=["faint", "other class", "moved", "appears", "cut by the border", "outside the overlap"],
)
def test_boxes_under_a_shift_of_eight_columns(first, second, expected):
    found = compare_boxes(detections(*first), detections(*second), (0, 8), [50, 100], 0.5)
    assert found.matched.tolist() == expected


def test_label_maps_are_compared_in_their_overlap():
    labels = torch.randint(100, (9, 7))
    agreeing = same_pixels(labels, labels.roll((2, -3), (0, 1)), (2, -3))
    assert agreeing.shape == (7, 4) and agreeing.all()
    assert same_pixels(labels, labels, (20, -20)).numel() == 0


def coco_ap(annotations, results):
    truth = COCO()
    truth.dataset = {**annotations, "info": {}}
    truth.createIndex()
    rows = [(key, row) for key, found in results.items() for row in found.tolist()]
    listed = [
        dict(image_id=key, bbox=row[:4], score=row[4], category_id=int(row[5])) for key, row in rows
    ]
    evaluation = COCOeval(truth, truth.loadRes(listed), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


@pytest.mark.parametrize("seed", range(3))
def test_delta_ap_against_pycocotools_over_every_choice(seed):
    random = np.random.default_rng(seed)
    boxes = random.uniform(10, 40, (3, 4, 4))
    categories = random.integers(1, 3, (3, 4))
    annotations = dict(
        images=[dict(id=image) for image in range(3)],
        categories=[dict(id=1), dict(id=2), dict(id=3)],
        annotations=[
            dict(
                id=4 * i + j + 1,
                image_id=i,
                category_id=int(categories[i, j]),
                bbox=boxes[i, j].tolist(),
            )
            | dict(area=100, iscrowd=int(j == 3))
            for i, j in itertools.product(range(3), range(4))
        ],
    )
    by_offset = [
        {
            i: np.c_[boxes[i] + random.normal(0, 2, (4, 4)), random.random(4), categories[i]]
            for i in range(3)
        }
        for _ in range(2)
    ]
    choices = list(itertools.product(range(2), repeat=3))
    every = [coco_ap(annotations, {i: by_offset[o][i] for i, o in enumerate(c)}) for c in choices]
    found = delta_ap.delta_ap(annotations, by_offset)
    assert found["value"] > 0
    expected = dict(ap=every[0], best=max(every), worst=min(every), value=max(every) - min(every))
    assert found == pytest.approx(expected, abs=1e-6)
