_base_ = "swin-t-arm-finetune_1xb32-30e_in1k.py"

model = dict(backbone=dict(model_name="resnet18.a1_in1k", drop_path_rate=0.0))
