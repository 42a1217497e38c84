_base_ = "../_base_/imagenet_resnet.py"

model = dict(backbone=dict(model_name="resnet50", num_classes=1000))
