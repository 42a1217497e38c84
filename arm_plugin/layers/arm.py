"""The Aliasing Reduction Module and its three filters. Maps are (B, H, W, C)."""

from dataclasses import asdict, fields
from typing import Any

import torch
import torch.fx
from torch import Tensor, nn

from arm_plugin.errors import UsageError, check_choice
from arm_plugin.layers.arm_options import ARMOptions as ARMOptions
from arm_plugin.layers.own_filters import OwnFilter
from arm_plugin.ops.filtering import filter_per_channel, filter_per_position
from arm_plugin.ops.kernels import gaussian_kernels, sample_bank

torch.fx.wrap("filter_per_channel")
torch.fx.wrap("filter_per_position")


class BankFilter(nn.Module):
    """Filters each position with its own mix of a fixed bank of Gaussians and DoGs."""

    bank: Tensor

    def __init__(self, channels: int, options: ARMOptions, border: str, **factory: Any) -> None:
        super().__init__()
        self.size = size = int(options.arm_kernel_size)
        self.dog_count = int(options.arm_dog_count)
        self.seed = int(options.arm_seed)
        self.border = border
        self.groups, self.per_image = int(options.arm_groups), options.arm_estimator == "image"
        if channels % self.groups:
            raise UsageError(f"arm_groups={self.groups} must divide ARM's {channels} channels.")
        self.intervals = dict(
            theta=options.arm_theta, gamma=options.arm_gamma, sigma=options.arm_sigma
        )
        self.register_buffer("bank", torch.empty(options.arm_bank_size, size, size, **factory))
        count = options.arm_bank_size * self.groups
        # Bare parameters, not nn.Linear: hosts re-initialise every Linear from the global RNG.
        self.estimator_weight = nn.Parameter(torch.empty(count, channels, **factory))
        self.estimator_bias = nn.Parameter(torch.empty(count, **factory))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Earlier pickles lack these.
        super().__setstate__(dict(groups=1, per_image=False, intervals={}) | state)

    def initial_state(self) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(self.seed)
        bank = sample_bank(self.size, len(self.bank), self.dog_count, generator, **self.intervals)
        noise = torch.randn(
            self.estimator_weight.shape, generator=generator, dtype=bank.dtype, device="cpu"
        )
        return {
            "bank": bank,
            "estimator_weight": 0.02 * noise,
            "estimator_bias": bank.new_zeros(len(noise)),
        }

    def kernels(self, x: Tensor) -> Tensor:
        """(groups · B, H, W, size²): each position's mix of the bank, group after group."""
        seen = x.mean([1, 2]) if self.per_image else x.flatten(0, 2)
        # (n, groups·B·H·W): a softmax over so short a last dimension would not be vectorised.
        logits = torch.addmm(self.estimator_bias[:, None], self.estimator_weight, seen.T)
        count, taps = self.bank.shape[0], self.size * self.size
        logits = logits.view(count, self.groups * seen.shape[0])
        parts = logits.split([count - self.dog_count, self.dog_count])
        # Gaussians sum to 1 and DoGs to 0, so every mix leaves a constant map as it is.
        kernels = torch.cat([parts[0].softmax(0), parts[1].tanh()]).T @ self.bank.flatten(1)
        if self.per_image:
            return kernels[:, None, None].repeat(1, x.shape[1], x.shape[2], 1)
        return kernels.view(self.groups * x.shape[0], x.shape[1], x.shape[2], taps)

    def forward(self, x: Tensor, shift: tuple[int, int] = (0, 0)) -> Tensor:
        kernels = self.kernels(x)
        if self.groups == 1:
            return filter_per_position(x, kernels, self.size, self.border, shift)
        apart = x.unflatten(3, [self.groups, -1]).permute(3, 0, 1, 2, 4).flatten(0, 1)
        apart = filter_per_position(apart, kernels, self.size, self.border, shift)
        return apart.unflatten(0, [self.groups, x.shape[0]]).permute(1, 2, 3, 0, 4).flatten(3)

    def extra_repr(self) -> str:
        return f"size={self.size}, kernels={len(self.bank)}, dogs={self.dog_count}"


class KernelFilter(nn.Module):
    """One fixed Gaussian, or a learned depthwise convolution that starts as that Gaussian."""

    def __init__(self, channels: int, options: ARMOptions, border: str, **factory: Any) -> None:
        super().__init__()
        self.size = size = int(options.arm_kernel_size)
        self.border = border
        self.deviation = options.arm_gamma[0] if options.arm_gamma else size // 2
        self.stride = 1
        if options.arm_filter == "learned":
            self.kernel = nn.Parameter(torch.empty(channels, size, size, **factory))
        else:
            self.register_buffer("kernel", torch.empty(1, size, size, **factory))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Earlier pickles lack these.
        super().__setstate__(dict(deviation=state["size"] // 2, stride=1) | state)

    def initial_state(self) -> dict[str, Tensor]:
        # θ, γ, σ₁, σ₂
        shape = torch.tensor([[0, self.deviation, 1, 1]], dtype=torch.float64, device="cpu")
        return {"kernel": gaussian_kernels(self.size, shape).repeat(len(self.kernel), 1, 1)}

    def forward(self, x: Tensor, shift: tuple[int, int] = (0, 0)) -> Tensor:
        return filter_per_channel(x, self.kernel, self.border, shift, self.stride)

    def extra_repr(self) -> str:
        return f"size={self.size}, learned={isinstance(self.kernel, nn.Parameter)}"


class ARM(nn.Module):
    """``scale * (x + gate * (filter(x) - x))``, with a gate and a scale per channel.

    It starts open (gate 1). Closed (gate 0, scale 1) it returns its input.

    >>> ARM(16)(torch.ones(2, 5, 7, 16)).allclose(torch.tensor(1.0))
    True
    """

    gate: Tensor
    scale: Tensor

    def __init__(
        self,
        channels: int,
        options: ARMOptions | None = None,
        border: str = "replicate",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("border", border, ("replicate", "circular"))
        options = options or ARMOptions()
        self.options = asdict(options)
        built_in: dict[Any, Any] = dict(
            bank=BankFilter, gaussian=KernelFilter, learned=KernelFilter
        )
        filter_class = built_in.get(options.arm_filter, OwnFilter)
        self.filter = filter_class(channels, options, border, device=device, dtype=dtype)
        self.modulation = options.arm_modulation
        for name in ("gate", "scale"):
            values = torch.empty(channels, device=device, dtype=dtype)
            if self.modulation == "none":
                self.register_buffer(name, values)
            else:
                self.register_parameter(name, nn.Parameter(values))
        for mark in self._marks():
            self.register_buffer(mark, torch.empty(1, device=device, dtype=dtype))
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Earlier pickles lack the later options.
        options = {each.name: each.default for each in fields(ARMOptions)} | state["options"]
        super().__setstate__(dict(modulation="free") | state | dict(options=options))

    def _marks(self) -> list[str]:
        """Keys for the choices that no shape shows, so that other weights are refused."""
        names = ["arm_estimator", "arm_modulation"]
        chosen = [n for n in names if self.options[n] != getattr(ARMOptions, n)]
        marks = [f"{name.removeprefix('arm_')}_{self.options[name]}" for name in chosen]
        return marks + ["overlapping"] * ("patches" in self.options["arm_places"])

    def initial_state(self, gate: float) -> dict[str, Tensor]:
        """An untrained state dict on the CPU. It depends on the options alone."""
        if gate != 1:
            check_closes(self.modulation)
        ones = torch.ones(len(self.gate), device="cpu")
        state = {f"filter.{name}": value for name, value in self.filter.initial_state().items()}
        marks = {mark: ones.new_ones(1) for mark in self._marks()}
        return {"gate": gate * ones, "scale": ones, **marks, **state}

    def reset_parameters(self, gate: float = 1.0) -> None:
        own = self.state_dict()
        for name, value in self.initial_state(gate).items():
            own[name].copy_(value)

    def opening(self) -> Tensor:
        """The gates as they act."""
        if self.modulation != "bounded":
            return self.gate
        # Reflected at 0 and 1: beyond a clamp, a gate would never get a gradient again.
        folded = self.gate.remainder(2)
        return torch.where(folded > 1, 2 - folded, folded)

    def forward(self, x: Tensor, shift: tuple[int, int] = (0, 0)) -> Tensor:
        """With a Swin block's cyclic `shift`, filter the map as it was before that was undone."""
        x = x.contiguous()  # once, where a ViT's prefix tokens lie between the samples
        return self.mix(x, self.filter(x, (0, 0) if self.filter.border == "circular" else shift))

    def mix(self, x: Tensor, filtered: Tensor) -> Tensor:
        filtered_share = self.scale * self.opening()
        kept = x * (self.scale - filtered_share).to(x.dtype)
        return torch.addcmul(kept, filtered, filtered_share.to(x.dtype))


def check_closes(modulation: str) -> None:
    if modulation == "none":
        raise UsageError(
            "arm_modulation='none' has no gate that could keep the outputs of stock weights. "
            "Train such a model from scratch."
        )
