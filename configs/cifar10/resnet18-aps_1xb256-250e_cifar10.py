_base_ = "resnet18_1xb256-250e_cifar10.py"

model = dict(backbone=dict(model_name="resnet18_cifar_aps", aps_select="authors"))
