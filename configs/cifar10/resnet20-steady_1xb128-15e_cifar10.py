# Blur and a consistency loss, against real shifts. Neither the blur nor the weight is tuned.
_base_ = "resnet20-short_1xb128-15e_cifar10.py"

model = dict(
    backbone=dict(blur=5, padding_mode="zeros"),
    # The fill is black after normalisation, as in CIFAR's usual padded crops.
    real_shifts=dict(limit=3, consistency=8, fill=(-1.989, -1.980, -1.707)),
)
