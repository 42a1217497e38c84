data_root = "{{$DATA_ROOT:data/ade/ADEChallengeData2016}}"


def _loader(split, batch_size, sampler, pipeline):
    reader = "LoadImageOrSkip" if split == "training" else "LoadImageFromFile"
    return dict(
        batch_size=batch_size,
        num_workers=4,
        persistent_workers=True,
        sampler=dict(type=sampler, shuffle=split == "training"),
        dataset=dict(
            type="ADE20KDataset",
            data_root=data_root,
            data_prefix=dict(img_path=f"images/{split}", seg_map_path=f"annotations/{split}"),
            pipeline=[dict(type=reader), *pipeline, dict(type="PackSegInputs")],
        ),
    )


def _resize(ratio):
    return dict(type="Resize", scale=(int(2048 * ratio), int(512 * ratio)), keep_ratio=True)


_labels = dict(type="LoadAnnotations", reduce_zero_label=True)
_training = [
    _labels,
    dict(type="RandomResize", scale=(2048, 512), ratio_range=(0.5, 2.0), keep_ratio=True),
    dict(type="RandomCrop", crop_size=(512, 512), cat_max_ratio=0.75),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PhotoMetricDistortion"),
]

train_dataloader = _loader("training", 2, "InfiniteSampler", _training)
val_dataloader = _loader("validation", 1, "DefaultSampler", [_resize(1), _labels])
test_dataloader = val_dataloader
test_pipeline = val_dataloader["dataset"]["pipeline"]  # for the hosts' inference functions
val_evaluator = dict(type="IoUMetric", iou_metrics=["mIoU"])
test_evaluator = val_evaluator

# The ratios multiply the single-scale test size, not each file's own.
tta_model = dict(type="SegTTAModel")
tta_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(
        type="TestTimeAug",
        transforms=[
            [_resize(ratio) for ratio in (0.5, 0.75, 1, 1.25, 1.5, 1.75)],
            [dict(type="RandomFlip", prob=chance) for chance in (0.0, 1.0)],
            [_labels],
            [dict(type="PackSegInputs")],
        ],
    ),
]
del _labels, _training
