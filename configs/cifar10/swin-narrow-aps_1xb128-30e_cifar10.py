_base_ = "swin-narrow_1xb128-30e_cifar10.py"

model = dict(backbone=dict(model_name="swin_t_aps"))
