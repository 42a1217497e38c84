_base_ = "swin-s_8xb128-300e_in1k.py"

model = dict(backbone=dict(model_name="swin_s_arm"))
