"""Keeps the module paths of earlier releases importable, for programs and for pickles."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each earlier module, and those that hold its names now.
MOVED = {
    "auditing.measures": ["auditing.plan", "auditing.tasks.base"],
    "auditing.wording": ["auditing.report.text"],
    "conversion": ["adapters.arm"],
    "data.scene": ["data.views"],
    "models.agreement": ["checkpoints.agreement"],
    "models.attach": ["adapters.arm"],
    "models.building": ["adapters.options", "adapters.swapping", "models.registration"],
    "models.convert": ["checkpoints.hosts"],
    "models.creation": ["checkpoints.header", "inference.sources.timm_models"],
    "models.layouts": ["checkpoints.layouts"],
    "models.loading": ["adapters.guards", "checkpoints.fit"],
    "models.naming": ["legacy.calls", "inference.sources.timm_models"],
    "models.patches": ["adapters.patches"],
    "models.polyphase": ["adapters.aps"],
    "models.probe": ["adapters.tracing"],
    "models.resnet_sampling": ["adapters.resnet"],
    "models.weights": ["checkpoints.files", "checkpoints.unwrapping"],
    "openmmlab.predictor": ["legacy.calls"],
    "ops.bags": ["ops.neighbours"],
}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        package, _dot, rest = name.partition(".")
        return ModuleSpec(name, self) if package == "arm_plugin" and rest in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for home in MOVED[module.__name__.partition(".")[2]]:
            names = vars(importlib.import_module(f"arm_plugin.{home}"))
            vars(module).update({name: names[name] for name in names if not name.startswith("__")})


def install() -> None:
    sys.meta_path.append(_Finder())
