_base_ = "coco_1x.py"

train_cfg = dict(max_epochs=36)
_base_.param_scheduler[1].milestones = [27, 33]
