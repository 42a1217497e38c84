def _head(loss_weight, **settings):
    return dict(
        num_classes=150,
        norm_cfg=dict(type="SyncBN"),
        loss_decode=dict(type="CrossEntropyLoss", loss_weight=loss_weight),
        **settings,
    )


model = dict(
    type="EncoderDecoder",
    data_preprocessor=dict(
        type="SegDataPreProcessor",
        bgr_to_rgb=True,
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        size=(512, 512),
    ),
    decode_head=_head(1.0, type="UPerHead", in_index=[0, 1, 2, 3], channels=512),
    auxiliary_head=_head(
        0.4, type="FCNHead", in_index=2, channels=256, num_convs=1, concat_input=False
    ),
    train_cfg=dict(),
    test_cfg=dict(mode="whole"),
)
