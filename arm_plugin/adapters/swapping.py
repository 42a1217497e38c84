"""The only module that changes the class of an existing object."""

import functools
from typing import Any, TypeVar, cast

from torch import nn

Extended = TypeVar("Extended", bound=nn.Module)


def extend(module: nn.Module, subclass: type[Extended]) -> Extended:
    """Give a host's module our subclass, keeping its weights, hooks and state-dict keys.

    If a user has subclassed the host too, their methods come first and ours are their `super()`.
    """
    if not isinstance(module, subclass):
        own, ours = cast(Any, (type(module), subclass))
        module.__class__ = subclass if issubclass(subclass, own) else combined(own, ours)
    return module  # type: ignore[return-value]


def override(module: nn.Module, mixin: type[nn.Module]) -> None:
    """Put the methods of `mixin` before the module's own, which become their `super()`."""
    if not isinstance(module, mixin):
        module.__class__ = combined(*cast(Any, (mixin, type(module))))


def become(module: nn.Module, other: type[Extended]) -> Extended:
    """Give a module an unrelated class. It keeps its hooks, and every name that it is held by."""
    module.__class__ = other
    return module  # type: ignore[return-value]


@functools.cache
def combined(first: Any, second: Any) -> Any:
    """A class with these two bases. It has no importable name, so it pickles as the pair."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_combined, (first, second), self.__dict__

    host = second if first.__module__.startswith("arm_plugin.layers.") else first
    members = {"__reduce_ex__": reduce, "__module__": host.__module__}  # `save` reads the library
    return type(host.__name__, (first, second), members)


def _new_combined(first: type, second: type) -> Any:
    return object.__new__(combined(first, second))
