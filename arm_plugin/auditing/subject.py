"""A model under audit, with what the audit knows about it."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_forward_pre_hook

from arm_plugin.auditing.outputs import read_outputs
from arm_plugin.data.views import Framing
from arm_plugin.errors import UsageError
from arm_plugin.layers.lock import GridLock


def _drops_out(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0


def _look_untrained(modules: list[Any]) -> bool:
    """Any training moves the norms' weights, or else the biases, off the 1 and 0 they start at."""
    norms = [each for each in modules if isinstance(each, _BatchNorm | nn.LayerNorm | nn.GroupNorm)]
    biases = [each.bias for each in modules if isinstance(getattr(each, "bias", None), Tensor)]
    values = [parameter for norm in norms for parameter in norm.parameters()] or biases
    return bool(values) and all(((value == 0) | (value == 1)).all() for value in values)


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
    unlocked: "Subject | None" = None

    def locked(self) -> "Subject":
        """The same model under `GridLock`, once its task is known."""
        model = GridLock(self.model, grow=self.task != "classification")
        name = f"{self.name} (locked)"
        return replace(self, name=name, model=model, notes=[], forward_seconds=0.0, unlocked=self)

    def probe(self, view: Tensor) -> Any:
        """Learn the task, and what can be seen of the modules that run, even inside a function."""
        modules = []

        def inspect(module: nn.Module, inputs: Any) -> None:
            modules.append(module)
            # Before it runs: a BatchNorm would overwrite its statistics.
            if module.training and (isinstance(module, _BatchNorm) or _drops_out(module)):
                raise UsageError(
                    f"{self.name} runs a {type(module).__name__} in training mode, which would "
                    "make its answers random. Call .eval() on the model first."
                )

        with register_module_forward_pre_hook(inspect):
            (answer,) = self.predict_batch([view])
        if self.weights == "unknown" and _look_untrained(modules):
            self.weights = "untrained"
        return answer

    @contextmanager
    def running(self) -> Iterator[None]:
        """Evaluate on our device, and hand a user's module back as it came."""
        if not isinstance(self.model, nn.Module):
            yield
            return
        modes = {module: module.training for module in self.model.modules()}
        home = next((parameter.device for parameter in self.model.parameters()), None)
        self.model.to(self.device)
        with suppress(NotImplementedError):  # an exported program has one mode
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
        try:
            output = self.model(images)
        except (RuntimeError, AssertionError) as error:
            raise UsageError(
                f"{self.name} failed on a {tuple(images.shape)} input: {error}. A smaller "
                "batch_size or another size may help. Tensors are passed at their own size."
            ) from error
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
