_base_ = "swin-t-arm_8xb128-300e_in1k.py"

# This project's variant of ARM, and not the paper's.
model = dict(backbone=dict(arm_preset="overlap"))
