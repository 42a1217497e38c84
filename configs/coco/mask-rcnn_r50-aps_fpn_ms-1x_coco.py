_base_ = "mask-rcnn_r50_fpn_ms-1x_coco.py"

# It starts from stock ImageNet weights: none trained with APS exist.
model = dict(backbone=dict(type="ResNetAPS"))
