_base_ = "resnet50_8xb32-90e_in1k.py"

model = dict(backbone=dict(model_name="resnet50_aps"))
