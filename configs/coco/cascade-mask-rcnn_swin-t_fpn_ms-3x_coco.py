_base_ = [
    "../_base_/models/cascade-mask-rcnn.py",
    "../_base_/datasets/coco.py",
    "../_base_/schedules/coco_3x.py",
]
