"""Registers our backbones with mmdet."""

from mmdet.models.backbones import resnet, swin
from mmdet.registry import MODELS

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


@MODELS.register_module()
class ResNetAPS(ResNetAPSBackbone, resnet.ResNet):
    """mmdet's ResNet with APS."""

    block_classes = (BasicBlock, Bottleneck)
