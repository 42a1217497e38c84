_base_ = "../_base_/imagenet_deit.py"

model = dict(
    backbone=dict(model_name="deit_small_patch16_224", num_classes=1000, drop_path_rate=0.1)
)
