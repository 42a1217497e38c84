_base_ = "upernet_r50_8xb2-160k_ade20k-512x512.py"

# It starts from stock ImageNet weights: none trained with APS exist.
model = dict(backbone=dict(type="ResNetAPS"))
