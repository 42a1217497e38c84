_base_ = "upernet_swin-t-arm_8xb2-160k_ade20k-512x512.py"

# This project's variant of ARM, and not the paper's.
model = dict(backbone=dict(arm_preset="overlap"))
