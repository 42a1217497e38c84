def _coder(xy, wh):
    return dict(type="DeltaXYWHBBoxCoder", target_means=[0.0] * 4, target_stds=[xy, xy, wh, wh])


def _pooling(size):
    return dict(
        type="SingleRoIExtractor",
        roi_layer=dict(type="RoIAlign", output_size=size, sampling_ratio=0),
        featmap_strides=[4, 8, 16, 32],
        out_channels=256,
    )


def _targets(positive_iou, negative_iou, count, positive_share, add_truth):
    return dict(
        assigner=dict(
            type="MaxIoUAssigner",
            pos_iou_thr=positive_iou,
            neg_iou_thr=negative_iou,
            min_pos_iou=negative_iou,
            match_low_quality=True,
        ),
        sampler=dict(
            type="RandomSampler",
            num=count,
            pos_fraction=positive_share,
            add_gt_as_proposals=add_truth,
        ),
        pos_weight=-1,
    )


def _proposals(per_level):
    nms = dict(type="nms", iou_threshold=0.7)
    return dict(nms_pre=per_level, nms=nms, max_per_img=1000, min_bbox_size=0)


model = dict(
    type="MaskRCNN",
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        bgr_to_rgb=True,
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        pad_size_divisor=32,
        pad_mask=True,
    ),
    # Swin-T is the host's default size. No weights trained with ARM exist to start from.
    backbone=dict(
        type="SwinTransformer",
        drop_path_rate=0.2,
        init_cfg=dict(type="Pretrained", checkpoint="timm://swin_tiny_patch4_window7_224.ms_in1k"),
    ),
    neck=dict(type="FPN", in_channels=[96, 192, 384, 768], out_channels=256, num_outs=5),
    rpn_head=dict(
        type="RPNHead",
        in_channels=256,
        feat_channels=256,
        anchor_generator=dict(
            type="AnchorGenerator", strides=[4, 8, 16, 32, 64], scales=[8], ratios=[0.5, 1.0, 2.0]
        ),
        bbox_coder=_coder(1.0, 1.0),
        loss_cls=dict(type="CrossEntropyLoss", use_sigmoid=True),
        loss_bbox=dict(type="L1Loss"),
    ),
    roi_head=dict(
        type="StandardRoIHead",
        bbox_roi_extractor=_pooling(7),
        bbox_head=dict(
            type="Shared2FCBBoxHead",
            num_classes=80,
            in_channels=256,
            fc_out_channels=1024,
            bbox_coder=_coder(0.1, 0.2),
            loss_bbox=dict(type="L1Loss"),
        ),
        mask_roi_extractor=_pooling(14),
        mask_head=dict(type="FCNMaskHead", num_classes=80, in_channels=256, conv_out_channels=256),
    ),
    train_cfg=dict(
        rpn=dict(_targets(0.7, 0.3, 256, 0.5, add_truth=False), allowed_border=-1),
        rpn_proposal=_proposals(2000),
        rcnn=dict(_targets(0.5, 0.5, 512, 0.25, add_truth=True), mask_size=28),
    ),
    test_cfg=dict(
        rpn=_proposals(1000),
        rcnn=dict(
            score_thr=0.05,
            nms=dict(type="nms", iou_threshold=0.5),
            max_per_img=100,
            mask_thr_binary=0.5,
        ),
    ),
)
