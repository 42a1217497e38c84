_base_ = "resnet20_1xb256-250e_cifar10.py"

model = dict(backbone=dict(model_name="resnet20_cifar_aps", aps_select="authors"))
