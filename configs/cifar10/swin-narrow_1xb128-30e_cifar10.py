_base_ = [
    "../_base_/datasets/cifar10.py",
    "../_base_/schedules/small_adamw.py",
    "../_base_/classification_runtime.py",
]

model = dict(
    type="TimmClassifier",
    backbone=dict(
        model_name="swin_tiny_patch4_window7_224",
        num_classes=10,
        img_size=32,
        patch_size=4,
        window_size=4,
        embed_dim=64,
        depths=(2, 2),
        num_heads=(2, 4),
        drop_path_rate=0.1,
    ),
)
train_dataloader = dict(batch_size=128)
train_cfg = dict(by_epoch=True, max_epochs=30, val_interval=1)
auto_scale_lr = dict(enable=False, base_batch_size=128)
