"""timm's Swin with ARM."""

from typing import Any, Optional

import torch
import torch.fx
from timm.models import generate_default_cfgs, register_model
from timm.models.swin_transformer import (
    PatchMerging,
    SwinTransformer,
    SwinTransformerBlock,
    checkpoint_filter_fn,
)
from torch import Tensor, nn

from arm_plugin.layers.arm import ARMOptions
from arm_plugin.models import layouts
from arm_plugin.models.attach import attach_arm, modulation_names
from arm_plugin.models.building import build, extend, pop_options, stock_cfgs
from arm_plugin.models.loading import guard_loading


@torch.fx.wrap
def shifted_window_mask(x: Tensor, window: tuple[int, int], shift: tuple[int, int]) -> Tensor:
    """The (windows, N, N) bias that keeps the wrapped parts of a rolled (B, H, W, …) map apart."""
    height, width = x.shape[1] + -x.shape[1] % window[0], x.shape[2] + -x.shape[2] % window[1]
    wrapped_rows = torch.arange(height, device=x.device) >= height - shift[0]
    wrapped_columns = torch.arange(width, device=x.device) >= width - shift[1]
    rows = wrapped_rows.long().view(-1, 1, window[0], 1)
    columns = wrapped_columns.long().view(1, -1, 1, window[1])
    region = (2 * rows + columns).view(-1, window[0] * window[1])
    return (region[:, :, None] != region[:, None, :]).to(x.dtype) * -100.0


class AnySizeMerging(PatchMerging):
    """Older timm releases pad the wrong side of a map that has one odd side."""

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.pad(x, [0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2])  # (B, H, W, C)
        patches = x.unflatten(2, [-1, 2]).unflatten(1, [-1, 2])
        return self.reduction(self.norm(patches.permute(0, 1, 3, 4, 2, 5).flatten(3)))


class TraceableBlock(SwinTransformerBlock):
    """timm builds the mask for each input with assignments that FX cannot trace."""

    def get_attn_mask(
        self,
        x: Optional[Tensor] = None,
        device: Optional[torch.device] = None,
        dtype: Optional[torch.dtype] = None,
    ) -> Optional[Tensor]:
        if self.shift_size[0] == 0 and self.shift_size[1] == 0:
            return None
        if x is None:
            x = self.norm1.weight.new_empty(0, self.input_resolution[0], self.input_resolution[1])
        return shifted_window_mask(x, self.window_size, self.shift_size)


class SwinARMBlock(TraceableBlock):
    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path1(self.arm(self._attn(self.norm1(x)), self.shift_size))
        return x + self.drop_path2(self.mlp(self.norm2(x)))


class SwinTransformerARM(SwinTransformer):
    """Takes timm's arguments and those of `ARMOptions`. ARM goes into the first stage."""

    def __init__(self, *args: Any, strict_img_size: bool = False, **kwargs: Any) -> None:
        options = pop_options(ARMOptions, kwargs)
        super().__init__(*args, strict_img_size=strict_img_size, **kwargs)
        self.patch_embed.dynamic_img_pad = not strict_img_size
        for stage in self.layers[1:]:
            extend(stage.downsample, AnySizeMerging)
        blocks = [extend(block, TraceableBlock) for stage in self.layers for block in stage.blocks]
        attach_arm(blocks, SwinARMBlock, options, default_count=len(self.layers[0].blocks))
        guard_loading(self)

    @torch.jit.ignore
    def no_weight_decay(self) -> set[str]:
        return super().no_weight_decay() | modulation_names(self)


default_cfgs = generate_default_cfgs(
    stock_cfgs("swin_t_arm", "swin_tiny_patch4_window7_224")
    | stock_cfgs("swin_s_arm", "swin_small_patch4_window7_224")
    | stock_cfgs("swin_b_arm", "swin_base_patch4_window7_224")
)


def _filter_checkpoint(state: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Older timm releases take any file without "head.fc.weight" for one of Microsoft's."""
    if "head.fc.weight" in state or layouts.detect(state) != ("Swin", "timm"):
        return checkpoint_filter_fn(state, model)
    state = checkpoint_filter_fn({**state, "head.fc.weight": torch.empty(0)}, model)
    del state["head.fc.weight"]
    return state


def _create(name: str, pretrained: bool, size: dict[str, Any], kwargs: dict[str, Any]) -> nn.Module:
    kwargs = size | kwargs
    out_indices = kwargs.pop("out_indices", tuple(range(len(kwargs["depths"]))))
    return build(
        SwinTransformerARM,
        name,
        pretrained,
        pretrained_filter_fn=_filter_checkpoint,
        feature_cfg=dict(flatten_sequential=True, out_indices=out_indices),
        **kwargs,
    )


@register_model
def swin_t_arm(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    size = dict(embed_dim=96, depths=(2, 2, 6, 2), num_heads=(3, 6, 12, 24))
    return _create("swin_t_arm", pretrained, size, kwargs)


@register_model
def swin_s_arm(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    size = dict(embed_dim=96, depths=(2, 2, 18, 2), num_heads=(3, 6, 12, 24))
    return _create("swin_s_arm", pretrained, size, kwargs)


@register_model
def swin_b_arm(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    size = dict(embed_dim=128, depths=(2, 2, 18, 2), num_heads=(4, 8, 16, 32))
    return _create("swin_b_arm", pretrained, size, kwargs)
