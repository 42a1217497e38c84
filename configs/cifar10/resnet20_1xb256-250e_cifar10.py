_base_ = [
    "../_base_/datasets/cifar10.py",
    "../_base_/schedules/cifar10_sgd.py",
    "../_base_/classification_runtime.py",
]

model = dict(
    type="TimmClassifier",
    backbone=dict(
        model_name="resnet20_cifar",
        blur=1,
        padding_mode="circular",
        # As in the APS authors' code.
        blur_border="reflect",
        zero_init_last=False,
    ),
)
