_base_ = "deit-t_8xb128-300e_in1k.py"

model = dict(backbone=dict(model_name="deit_t_arm"))
