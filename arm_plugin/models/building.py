"""What the entry points share: argument checks, weight tags, and extending a host's module."""

import dataclasses
import difflib
import functools
from typing import Any, TypeVar, cast

import timm
from timm.models import PretrainedCfg, build_model_with_cfg, get_pretrained_cfg
from torch import nn

from arm_plugin.models.loading import guard_loading

Options = TypeVar("Options")
Extended = TypeVar("Extended", bound=nn.Module)


def pop_options(options_class: type[Options], kwargs: dict[str, Any]) -> Options:
    """Take our arguments out of a host's. Some hosts would swallow a misspelt one."""
    known = [field.name for field in dataclasses.fields(options_class)]  # type: ignore[arg-type]
    for name in kwargs:
        if name.startswith(("arm_", "aps_")) and name not in known:
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
            hint = f"Did you mean {close[0]}?" if close else f"This model takes {', '.join(known)}."
            raise TypeError(f"Unknown argument {name}={kwargs[name]!r}. {hint}")
    return options_class(**{name: kwargs.pop(name) for name in known if name in kwargs})


def only_options(options_class: type[Options], arguments: dict[str, Any]) -> Options:
    """The same where no host takes the rest."""
    rest = dict(arguments)
    options = pop_options(options_class, rest)
    if rest:
        known = ", ".join(vars(options))
        raise TypeError(f"Unknown argument {next(iter(rest))}. The options are {known}.")
    return options


def extend(module: nn.Module, subclass: type[Extended]) -> Extended:
    """Give a host's module our subclass, keeping its weights, hooks and state-dict keys.

    If a user has subclassed the host too, their methods come first and ours are their `super()`.
    """
    if not isinstance(module, subclass):
        own, ours = cast(Any, (type(module), subclass))
        module.__class__ = subclass if issubclass(subclass, own) else combined(own, ours)
    return module  # type: ignore[return-value]


@functools.cache
def combined(first: Any, second: Any) -> Any:
    """A class with these two bases. It has no importable name, so it pickles as the pair."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_combined, (first, second), self.__dict__

    return type(first.__name__, (first, second), {"__reduce_ex__": reduce})


def _new_combined(first: type, second: type) -> Any:
    return object.__new__(combined(first, second))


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
