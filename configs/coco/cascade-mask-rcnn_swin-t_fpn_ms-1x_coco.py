_base_ = [
    "../_base_/models/cascade-mask-rcnn.py",
    "../_base_/datasets/coco.py",
    "../_base_/schedules/coco_1x.py",
]

# The Swin authors' rate for this schedule.
model = dict(backbone=dict(drop_path_rate=0.0))
