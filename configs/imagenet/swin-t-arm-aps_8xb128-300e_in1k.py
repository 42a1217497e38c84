_base_ = "swin-t_8xb128-300e_in1k.py"

model = dict(backbone=dict(model_name="swin_t_arm_aps"))
