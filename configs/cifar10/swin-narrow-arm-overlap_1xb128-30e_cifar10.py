_base_ = "swin-narrow-arm_1xb128-30e_cifar10.py"

# This project's variant of ARM, and not the paper's.
model = dict(backbone=dict(arm_preset="overlap"))
