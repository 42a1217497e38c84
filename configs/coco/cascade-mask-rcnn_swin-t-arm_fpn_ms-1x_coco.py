_base_ = "cascade-mask-rcnn_swin-t_fpn_ms-1x_coco.py"

# ARM starts closed, on stock ImageNet weights: none trained with ARM exist.
model = dict(backbone=dict(type="SwinARM"))
