# The embedded default: it needs no download and no GPU.
_base_ = [
    "../_base_/datasets/digits.py",
    "../_base_/schedules/small_adamw.py",
    "../_base_/classification_runtime.py",
]

model = dict(
    type="TimmClassifier",
    backbone=dict(
        model_name="swin_t_arm",
        num_classes=10,
        img_size=16,
        patch_size=2,
        window_size=4,
        embed_dim=32,
        depths=(2, 2),
        num_heads=(2, 4),
        drop_path_rate=0.0,
    ),
    label_smoothing=0.1,
)
train_cfg = dict(by_epoch=True, max_epochs=30, val_interval=5)
auto_scale_lr = dict(enable=False, base_batch_size=50)
default_hooks = dict(logger=dict(interval=24), checkpoint=dict(interval=5))
