_base_ = "loaders.py"

data_root = "{{$DATA_ROOT:data/cifar10}}"
_pixels = dict(input_size=32, mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616))
_evaluation = dict(
    type="Cifar10Images",
    data_root=data_root,
    # Nothing is resized here. An audit resamples its sub-pixel views so, and bilinear would blur.
    transform=dict(_pixels, crop_pct=1.0, interpolation="bicubic"),
    shifts=dict(circular_shift=3, crop_shift=3),
)

train_dataloader = dict(
    batch_size=256,
    num_workers=2,
    dataset=dict(
        type="Cifar10Images",
        data_root=data_root,
        split="train",
        # Horizontal flips only.
        transform=dict(
            _pixels, is_training=True, scale=(1.0, 1.0), ratio=(1.0, 1.0), color_jitter=None
        ),
    ),
)
val_dataloader = dict(batch_size=256, num_workers=2, dataset=dict(_evaluation, split="val"))
test_dataloader = dict(batch_size=256, num_workers=2, dataset=dict(_evaluation, split="test"))
del _pixels, _evaluation  # a printed config should hold only settings that have an effect
