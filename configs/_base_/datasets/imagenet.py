_base_ = "loaders.py"

data_root = "{{$DATA_ROOT:data/imagenet}}"
_pixels = dict(
    input_size=224, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), interpolation="bicubic"
)
_evaluation = dict(
    type="ClassFolders",
    data_root=data_root,
    transform=dict(_pixels, crop_pct=0.875),
    shifts=dict(circular_shift=32, crop_shift=8),
)

train_dataloader = dict(
    batch_size=128,
    num_workers=8,
    pin_memory=True,
    dataset=dict(
        type="ClassFolders",
        data_root=data_root,
        split="train",
        transform=dict(
            _pixels,
            is_training=True,
            auto_augment="rand-m9-mstd0.5-inc1",
            re_prob=0.25,
            re_mode="pixel",
        ),
    ),
)
val_dataloader = dict(batch_size=128, num_workers=8, dataset=dict(_evaluation, split="val"))
test_dataloader = dict(batch_size=128, num_workers=8, dataset=dict(_evaluation, split="val"))
del _pixels, _evaluation  # a printed config should hold only settings that have an effect
