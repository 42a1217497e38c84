_base_ = "resnet50_1xb256-250e_cifar10.py"

model = dict(backbone=dict(model_name="resnet50_cifar_aps", aps_select="authors"))
