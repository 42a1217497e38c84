_base_ = "deit-s_8xb128-300e_in1k.py"

model = dict(backbone=dict(model_name="deit_s_aps"))
