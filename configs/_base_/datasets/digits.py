_base_ = "loaders.py"

_pixels = dict(input_size=16, mean=(0.3, 0.3, 0.3), std=(0.4, 0.4, 0.4), interpolation="bilinear")
_evaluation = dict(
    type="Digits",
    transform=dict(_pixels, crop_pct=1.0),
    shifts=dict(circular_shift=1, crop_shift=1),
)

train_dataloader = dict(
    batch_size=50,
    num_workers=0,
    dataset=dict(
        type="Digits",
        split="train",
        transform=dict(_pixels, is_training=True, scale=(0.8, 1.0), hflip=0.0, color_jitter=None),
    ),
)
val_dataloader = dict(batch_size=200, num_workers=0, dataset=dict(_evaluation, split="val"))
test_dataloader = dict(batch_size=200, num_workers=0, dataset=dict(_evaluation, split="test"))
del _pixels, _evaluation  # a printed config should hold only settings that have an effect
