_base_ = "../_base_/imagenet_swin.py"

model = dict(
    backbone=dict(model_name="swin_tiny_patch4_window7_224", num_classes=1000, drop_path_rate=0.2)
)
