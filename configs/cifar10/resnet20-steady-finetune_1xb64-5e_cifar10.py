# Steadies a trained resnet20-short against real shifts. docs/results.md has the trials.
_base_ = "resnet20-short_1xb128-15e_cifar10.py"

load_from = "work_dirs/resnet20-short_1xb128-15e_cifar10/last.safetensors"
model = dict(
    backbone=dict(blur=5),
    # The fill is black after normalisation, as in CIFAR's usual padded crops.
    real_shifts=dict(limit=3, consistency=8, fill=(-1.989, -1.980, -1.707)),
)
optim_wrapper = dict(optimizer=dict(lr=0.02))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=30),
    dict(type="CosineAnnealingLR", eta_min=0.0, by_epoch=False),
]
train_dataloader = dict(batch_size=64)
train_cfg = dict(max_epochs=5)
auto_scale_lr = dict(base_batch_size=64)
