"""A host's own backbone, with the blur that `steady` has added to its starting weights."""

from typing import Any

from torch import nn

from arm_plugin.adapters.blur import add_blur


def register_blurred(registry: Any) -> None:
    @registry.register_module("Blurred")
    def build(host: str, blur: dict[str, Any], **arguments: Any) -> nn.Module:
        """`host` is the backbone's type, and `blur` holds the options of `add_blur`."""
        return add_blur(registry.build(dict(type=host, **arguments)), **blur)
