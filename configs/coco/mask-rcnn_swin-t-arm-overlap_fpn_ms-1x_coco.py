_base_ = "mask-rcnn_swin-t-arm_fpn_ms-1x_coco.py"

# This project's variant of ARM, and not the paper's.
model = dict(backbone=dict(arm_preset="overlap"))
