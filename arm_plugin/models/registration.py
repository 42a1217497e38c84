"""What the entry points share: the tags of stock weights, and the call of timm's builder."""

import dataclasses
from typing import Any

import timm
from timm.models import PretrainedCfg, build_model_with_cfg, get_pretrained_cfg
from torch import nn

from arm_plugin.adapters.guards import guard_loading


def stock_cfgs(name: str, stock: str, tag_format: str = "{}") -> dict[str, PretrainedCfg]:
    """Offer every set of weights of the timm model `stock` under `name`, its default first."""
    default = get_pretrained_cfg(stock)
    tagged = [get_pretrained_cfg(tagged) for tagged in timm.list_pretrained(f"{stock}.*")]
    return {
        f"{name}.{tag_format.format(cfg.tag)}": dataclasses.replace(
            cfg, description=f"The weights of {stock}.{cfg.tag}, trained without ARM or APS."
        )
        for cfg in sorted(tagged, key=lambda cfg: cfg.tag != default.tag)
    }


def build(model_class: type[nn.Module], name: str, pretrained: bool, **kwargs: Any) -> nn.Module:
    model = build_model_with_cfg(model_class, name, pretrained, **kwargs)
    if not isinstance(model, model_class):
        guard_loading(model)  # features_only drops the guarded model and keeps its children
    return model
