# The heads of the Swin authors' Cascade Mask R-CNN.
_base_ = "mask-rcnn.py"


def _head(xy, wh):
    return dict(
        type="ConvFCBBoxHead",
        num_classes=80,
        in_channels=256,
        num_shared_convs=4,
        conv_out_channels=256,
        norm_cfg=dict(type="SyncBN"),
        num_shared_fcs=1,
        fc_out_channels=1024,
        bbox_coder=dict(
            type="DeltaXYWHBBoxCoder", target_means=[0.0] * 4, target_stds=[xy, xy, wh, wh]
        ),
        reg_decoded_bbox=True,
        loss_bbox=dict(type="GIoULoss", loss_weight=10.0),
    )


def _targets(iou):
    return dict(
        assigner=dict(
            type="MaxIoUAssigner",
            pos_iou_thr=iou,
            neg_iou_thr=iou,
            min_pos_iou=iou,
            match_low_quality=False,
        ),
        sampler=dict(type="RandomSampler", num=512, pos_fraction=0.25, add_gt_as_proposals=True),
        pos_weight=-1,
        mask_size=28,
    )


# mmengine cannot merge a list into a dict, so these two replace the base's in place.
_base_.model.roi_head.bbox_head = [_head(0.1, 0.2), _head(0.05, 0.1), _head(0.033, 0.067)]
_base_.model.train_cfg.rcnn = [_targets(0.5), _targets(0.6), _targets(0.7)]
model = dict(
    type="CascadeRCNN",
    rpn_head=dict(loss_bbox=dict(type="SmoothL1Loss", beta=1 / 9)),
    roi_head=dict(type="CascadeRoIHead", num_stages=3, stage_loss_weights=[1, 0.5, 0.25]),
    train_cfg=dict(rpn=dict(allowed_border=0), rpn_proposal=dict(max_per_img=2000)),
)
