"""Registers our backbones and GridLock with mmdet."""

from mmdet.models.backbones import resnet, swin
from mmdet.registry import MODELS

from arm_plugin.adapters.arm import equip
from arm_plugin.openmmlab.blurred import register_blurred
from arm_plugin.openmmlab.lock import LockedDetector, register_lock
from arm_plugin.openmmlab.resnet import ResNetAPSBackbone, SampledBlock
from arm_plugin.openmmlab.swin import SwinARMBackbone, SwinARMBlock


class SwinBlock(SwinARMBlock, swin.SwinBlock):
    pass


class BasicBlock(SampledBlock, resnet.BasicBlock):
    pass


class Bottleneck(SampledBlock, resnet.Bottleneck):
    pass


@MODELS.register_module()
class SwinARM(SwinARMBackbone, swin.SwinTransformer):
    """mmdet's Swin with ARM."""

    block_class = SwinBlock


equip.register(swin.SwinTransformer, SwinARM.equip)


@MODELS.register_module()
class ResNetAPS(ResNetAPSBackbone, resnet.ResNet):
    """mmdet's ResNet with APS."""

    block_classes = (BasicBlock, Bottleneck)


register_blurred(MODELS)
register_lock(MODELS, LockedDetector, "predict")
