_base_ = "resnet56_1xb256-250e_cifar10.py"

model = dict(backbone=dict(model_name="resnet56_cifar_aps", aps_select="authors"))
