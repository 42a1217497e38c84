import copy
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from arm_plugin import GridLock
from arm_plugin.errors import UsageError
from arm_plugin.ops.anchor import find_anchor

both_ways = pytest.mark.parametrize("grow", [False, True])


def scene(side=320):
    """Faint texture, with a bright square on rows 110 to 129 and columns 120 to 159."""
    picture = 0.2 * torch.rand(3, side, side, generator=torch.Generator().manual_seed(0))
    picture[:, 110:130, 120:160] += 0.8
    return picture


def crops(corners, size=(192, 224)):
    return torch.stack([scene()[:, r : r + size[0], c : c + size[1]] for r, c in corners])


CORNERS = [(0, 0), (1, 30), (17, 2), (40, 55)]


def seen_by(lock_arguments, images):
    seen = []
    GridLock(lambda x: seen.append(x), **lock_arguments)(images)
    return seen[0]


def detect(images):
    found = []
    for image in images:
        mask = (image[0] > 0.7)[None]
        boxes = torchvision.ops.masks_to_boxes(mask)
        points = torch.cat([boxes[:, :2], torch.ones(1, 1)], 1)[None]
        found.append(
            dict(boxes=boxes, scores=torch.ones(1), masks=mask[:, None].float(), keypoints=points)
        )
    return found


@given(st.integers(1, 4), st.integers(128, 150), st.integers(128, 150))
def test_anchor_is_the_largest_hessian_determinant(channels, height, width):
    x = torch.rand(channels, height, width, generator=torch.Generator().manual_seed(height))
    weights = [1, 0.75, 0.375, 0.75][:channels]
    grey = ndimage.uniform_filter(np.einsum("c,chw->hw", weights, x.double().numpy()), 8)
    second, first = np.zeros((2, 17))
    second[::8], first[::8] = (1, -2, 1), (-0.5, 0, 0.5)
    rows, columns = (ndimage.correlate1d(grey, second, axis) for axis in (0, 1))
    mixed = ndimage.correlate1d(ndimage.correlate1d(grey, first, 0), first, 1)
    score = np.abs(rows * columns - mixed**2)[12:-11, 12:-11]
    rims = [np.minimum(np.arange(n) + 0.5, n - np.arange(n) - 0.5) / 24 for n in score.shape]
    score *= np.outer(*(np.minimum(rim, 1) ** 0.25 for rim in rims))
    assert score[tuple(find_anchor(x[None])[0] - 12)] == pytest.approx(score.max(), rel=1e-4)


@pytest.mark.parametrize("stride", [32, 16, 14, 5])
@both_ways
def test_every_crop_meets_the_grid_alike_after_a_short_move(stride, grow):
    images = crops([(index, 2 * index) for index in range(32)])
    before, after = (
        torch.cat([each["boxes"] for each in detect(x)])
        for x in (images, seen_by(dict(stride=stride, grow=grow), images))
    )
    assert len((after % stride).unique(dim=0)) == 1
    assert (after - before - grow * (stride // 2)).abs().max() <= stride / 2


def test_most_neighbouring_crops_give_the_model_the_very_same_input():
    seen = seen_by({}, crops([(row, 9) for row in range(33)]))
    assert sum(map(torch.equal, seen[1:], seen)) == 24


@both_ways
def test_boxes_masks_and_keypoints_come_back(grow):
    images = crops(CORNERS)
    torch.testing.assert_close(GridLock(detect, grow=grow)(images), detect(images))
    mixed = [images[0], images[1, :, :170, :191]]
    torch.testing.assert_close(GridLock(detect, grow=grow)(mixed), detect(mixed))


@both_ways
@pytest.mark.parametrize(
    "segment",
    [
        lambda x: (x[:, 0] > 0.7).long(),
        lambda x: (x > 0.7).float(),
        lambda x: (x > 0.7).permute(0, 2, 3, 1).float(),
        lambda x: (x[:, 0] > 0.7).numpy(),
        lambda x: list(x[:, 0] > 0.7),
        lambda x: OrderedDict(out=(x > 0.7).float(), aux=None),
        lambda x: dict(bbox=torchvision.ops.masks_to_boxes(x[:, 0] > 0.7), labels=x[:, 0] > 0.7),
        lambda x: (torch.ones(len(x), 4), (x > 0.7).float()),
    ],
)
def test_maps_come_back_in_the_form_that_the_model_gave_them(segment, grow):
    images = crops(CORNERS)
    found, expected = GridLock(segment, grow=grow)(images), segment(images)
    assert type(found) is type(expected)
    torch.testing.assert_close(found, expected)


@both_ways
def test_coarse_maps_come_back_to_a_fraction_of_a_cell(grow):
    def centres(maps):
        return np.array([ndimage.center_of_mass(each[0].numpy()) for each in maps])

    def segment(x):
        return F.avg_pool2d((x > 0.7).float(), 4)

    found, expected = GridLock(segment, grow=grow)(crops(CORNERS)), segment(crops(CORNERS))
    assert found.shape == expected.shape
    np.testing.assert_allclose(centres(found), centres(expected), atol=1e-3)
    labels = GridLock(lambda x: segment(x).round().long(), grow=grow)(crops(CORNERS))
    np.testing.assert_allclose(centres(labels), centres(expected), atol=0.8)


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 64))
def test_any_size_runs_and_a_grown_one_loses_no_pixel(height, width, stride):
    x = torch.rand(2, 3, height, width)
    assert torch.equal(GridLock(lambda x: x, stride, grow=True)(x), x)
    assert GridLock(lambda x: x, stride)(x).isfinite().all()


@torch.no_grad()
def test_torchvisions_detector_even_when_it_finds_nothing():
    backbone = torch.nn.Conv2d(3, 4, 16, 16)
    backbone.out_channels = 4
    anchors = torchvision.models.detection.rpn.AnchorGenerator(((32,),), ((1.0,),))
    settings = dict(rpn_anchor_generator=anchors, min_size=64, rpn_post_nms_top_n_test=2)
    for threshold, count in [(0, 1), (1, 0)]:
        model = torchvision.models.detection.MaskRCNN(
            backbone, 2, box_score_thresh=threshold, box_detections_per_img=1, **settings
        )
        (found,) = GridLock(model.eval(), grow=True)([crops(CORNERS)[0]])
        assert found["masks"].shape == (count, 1, 192, 224)


@pytest.mark.parametrize("neighbour", [0.0, float("nan"), float("inf")])
def test_a_picture_does_not_depend_on_its_batch(neighbour):
    images = crops(CORNERS)
    alone = torch.cat([seen_by({}, image[None]) for image in images])
    together = seen_by({}, torch.cat([images, torch.full_like(images[:1], neighbour)]))
    torch.testing.assert_close(together[:-1], alone)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_model_gets_the_dtype_and_layout_that_it_was_given(dtype, layout):
    images = (255 * crops(CORNERS)).round().to(dtype, memory_format=layout)
    seen = seen_by({}, images)
    assert seen.dtype == dtype and seen.is_contiguous(memory_format=layout)
    assert (seen.float() - seen_by({}, images.float())).abs().max() < 1


@pytest.mark.parametrize(
    ("name", "stride"), [("resnet10t", 32), ("resnet20_cifar", 4), ("vit_tiny_patch16_224", 16)]
)
def test_a_timm_model_gives_its_stride_and_stays_as_it_is(name, stride):
    model, x = timm.create_model(name).eval(), crops(CORNERS[:1], (224, 224))
    before, locked = model(x), GridLock(model)
    assert (locked.stride, locked.training) == (stride, False)
    for twin in (copy.deepcopy(locked), pickle.loads(pickle.dumps(locked))):
        assert torch.equal(twin(x), locked(x))
    assert torch.equal(model(x), before)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: torch.zeros(len(x), 100, 6),
        lambda x: dict(pred_boxes=torch.rand(len(x), 100, 4)),
        lambda x: [torch.zeros(7, 6) for _ in x],
        lambda x: [torch.zeros(len(x), 6) for _ in x],
        lambda x: [object() for _ in x],
        lambda x: tuple(torch.zeros(len(x), 6) for _ in x),
        lambda x: [dict(xyxyn=torch.full((1, 4), 2.0)) for _ in x],
        lambda x: [dict(boxes=9 * torch.ones(1, 4), hull=9 * torch.ones(1, 5, 2)) for _ in x],
        lambda x: [dict(landmarks=9 * torch.ones(1, 10)) for _ in x],
        lambda x: [[[10, 20, 30, 40]] for _ in x],
        lambda x: [dict(boxes=torch.tensor([[0.1, 0.2, 0.3, 0.4]])) for _ in x],
        lambda x: [dict(boxes=torch.zeros(1, 4), masks=torch.zeros(1, 1, 28, 28)) for _ in x],
    ],
)
def test_boxes_that_it_cannot_recognise_are_refused_rather_than_left_in_place(model):
    with pytest.raises(UsageError, match="cannot tell how to move"):
        GridLock(model)(crops(CORNERS))


def corners(x):
    return torchvision.ops.masks_to_boxes(x[:, 0] > 0.7)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "model",
    [
        lambda x: [dict(xyxy=box[None], box_scores=torch.ones(1)) for box in corners(x)],
        lambda x: dict(boxes_xyxy=corners(x)[:, None], logits=torch.ones(len(x), 1, 4)),
        lambda x: dict(landmarks=corners(x).view(-1, 2, 2)),
        lambda x: [dict(bbox=box[None], faceLandmarks=box.view(1, 2, 2)) for box in corners(x)],
        lambda x: dict(bbox_xywh=torchvision.ops.box_convert(corners(x), "xyxy", "xywh")),
        lambda x: (corners(x), torch.ones(len(x)), torch.ones(len(x), dtype=torch.long)),
        lambda x: [(torch.ones(1), box[None].numpy()) for box in corners(x)],
        lambda x: dict(boxes=list(corners(x)[:, None])),
    ],
)
def test_boxes_and_points_come_back_under_other_names(model, count):
    images = crops(CORNERS[:count])
    torch.testing.assert_close(GridLock(model)(images), model(images))


def test_bad_arguments_are_named():
    with pytest.raises(UsageError, match="needs a model or a function, not 'resnet18'"):
        GridLock("resnet18")
    with pytest.raises(UsageError, match="stride=0"):
        GridLock(detect, 0)
    with pytest.raises(UsageError, match=r"not \(3, 64, 64\)"):
        GridLock(detect)(torch.zeros(3, 64, 64))
    with pytest.raises(UsageError, match="away from their targets"):
        GridLock(torch.nn.Identity())(crops(CORNERS), [dict(boxes=torch.ones(1, 4))])
