_base_ = [
    "../_base_/models/upernet.py",
    "../_base_/datasets/ade20k.py",
    "../_base_/schedules/ade20k_160k.py",
]

model = dict(
    backbone=dict(
        type="VisionTransformer",
        img_size=(512, 512),
        embed_dims=384,
        num_heads=6,
        out_indices=(2, 5, 8, 11),
        drop_path_rate=0.1,
        norm_cfg=dict(type="LN", eps=1e-6),
        patch_bias=True,  # DeiT has one, which mmseg's default would drop
        init_cfg=dict(type="Pretrained", checkpoint="timm://deit_small_patch16_224.fb_in1k"),
    ),
    neck=dict(
        type="MultiLevelNeck", in_channels=[384] * 4, out_channels=384, scales=[4, 2, 1, 0.5]
    ),
    decode_head=dict(in_channels=[384] * 4),
    auxiliary_head=dict(in_channels=384, in_index=3),
)
