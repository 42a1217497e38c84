_base_ = "resnet50_1xb256-250e_cifar10.py"

model = dict(train_shift=3)
