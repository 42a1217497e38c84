"""A model under audit, with what the audit knows about it."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from arm_plugin.auditing.outputs import read_outputs
from arm_plugin.data.scene import Framing
from arm_plugin.errors import UsageError

_NORMS = (nn.modules.batchnorm._BatchNorm, nn.LayerNorm, nn.GroupNorm)


@dataclass
class Subject:
    name: str
    model: Callable[[Tensor], Any]
    framing: Framing | None = None  # None until the task is known
    normalisation: tuple[Sequence[float], Sequence[float]] | None = None
    classes: Sequence[str] | None = None
    weights: str = "unknown"  # or "trained", "untrained"
    notes: list[str] = field(default_factory=list)
    task: str = ""
    device: str = "cpu"
    batch_size: int = 1
    forward_seconds: float = 0.0

    def looks_untrained(self) -> bool:
        """Any training moves the scales and biases of a model's norms off 1 and 0."""
        modules = self.model.modules() if isinstance(self.model, nn.Module) else ()
        values = [p for norm in modules if isinstance(norm, _NORMS) for p in norm.parameters()]
        return bool(values) and all(((p == 0) | (p == 1)).all() for p in values)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Evaluate on our device, and hand a user's module back as it came."""
        if not isinstance(self.model, nn.Module):
            yield
            return
        modes = {module: module.training for module in self.model.modules()}
        home = next((parameter.device for parameter in self.model.parameters()), None)
        self.model.to(self.device)
        self.model.eval()
        try:
            yield
        finally:
            if home is not None:
                self.model.to(home)
            for module, mode in modes.items():
                module.training = mode

    def predict(self, views: Sequence[Tensor]) -> list[Any]:
        results = []
        for _, group in itertools.groupby(views, key=lambda view: view.shape):
            alike = list(group)
            for start in range(0, len(alike), self.batch_size):
                results += self.predict_batch(alike[start : start + self.batch_size])
        return results

    @torch.no_grad()
    def predict_batch(self, views: Sequence[Tensor]) -> list[Any]:
        images = self._as_input(views)
        start = time.perf_counter()
        output = self.model(images)
        if images.is_cuda:
            torch.cuda.synchronize(images.device)
        self.forward_seconds += time.perf_counter() - start
        task, results = read_outputs(output, images)
        if self.task not in ("", task):
            raise UsageError(f"{self.name} returned outputs for {self.task}, and then for {task}.")
        self.task = task
        return results

    def _as_input(self, views: Sequence[Tensor]) -> Tensor:
        # Files decode channels last, and a model of ours runs fastest so.
        images = torch.stack([view.permute(1, 2, 0) for view in views]).to(self.device)
        if self.normalisation is None:
            images = images.permute(0, 3, 1, 2).contiguous()
        else:
            mean, deviation = (images.new_tensor(each) for each in self.normalisation)
            # Whole rows at once: broadcasting over three channels is several times slower.
            rows, width = images.flatten(2), images.shape[2]
            rows.sub_(mean.repeat(width)).div_(deviation.repeat(width))
            images = images.permute(0, 3, 1, 2)
        parameters = self.model.parameters() if isinstance(self.model, nn.Module) else ()
        return images.to(next((p.dtype for p in parameters if p.is_floating_point()), images.dtype))
