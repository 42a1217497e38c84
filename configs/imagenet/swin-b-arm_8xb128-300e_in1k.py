_base_ = "swin-b_8xb128-300e_in1k.py"

model = dict(backbone=dict(model_name="swin_b_arm"))
