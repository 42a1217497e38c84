_base_ = "mask-rcnn_swin-t_fpn_ms-1x_coco.py"

model = dict(
    backbone=dict(
        _delete_=True,
        type="ResNet",
        depth=50,
        frozen_stages=1,
        norm_eval=True,
        init_cfg=dict(type="Pretrained", checkpoint="timm://resnet50.a1_in1k"),
    ),
    neck=dict(in_channels=[256, 512, 1024, 2048]),
)
