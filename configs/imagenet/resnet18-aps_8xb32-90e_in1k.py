_base_ = "resnet18_8xb32-90e_in1k.py"

model = dict(backbone=dict(model_name="resnet18_aps"))
