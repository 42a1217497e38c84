"""The Aliasing Reduction Module and its three filters. Maps are (B, H, W, C)."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.fx
from torch import Tensor, nn

from arm_plugin.errors import UsageError, check_choice, check_integer, is_integer
from arm_plugin.layers.own_filters import OwnFilter, name_of
from arm_plugin.ops.filtering import filter_per_channel, filter_per_position
from arm_plugin.ops.kernels import gaussian_kernels, sample_bank

torch.fx.wrap("filter_per_channel")
torch.fx.wrap("filter_per_position")


@dataclass(frozen=True)
class ARMOptions:
    """The `arm_*` arguments of every model."""

    arm_filter: str | type = "bank"
    arm_blocks: int | Sequence[int] | None = None
    arm_kernel_size: int = 3
    arm_bank_size: int = 8
    arm_dog_count: int = 2
    arm_seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "arm_filter", name_of(self.arm_filter))
        check_choice("arm_kernel_size", self.arm_kernel_size, range(3, 16, 2))
        check_integer("arm_bank_size", self.arm_bank_size, 1, 1024)
        check_integer("arm_dog_count", self.arm_dog_count, 0)
        if self.arm_dog_count >= self.arm_bank_size:
            raise UsageError(
                f"arm_dog_count={self.arm_dog_count} leaves no Gaussian in a bank of "
                f"arm_bank_size={self.arm_bank_size}. Lower the first or raise the second."
            )
        check_integer("arm_seed", self.arm_seed, 0, 2**63 - 1)

    def block_indices(self, depth: int, default_count: int) -> list[int]:
        """Resolve `arm_blocks`, a count of leading blocks or their indices, for `depth` blocks."""
        blocks = default_count if self.arm_blocks is None else self.arm_blocks
        if not isinstance(blocks, Sequence):
            check_integer("arm_blocks", blocks, 1, depth)
            return list(range(blocks))
        in_range = all(is_integer(index) and 0 <= index < depth for index in blocks)
        if not blocks or not in_range or len(set(blocks)) < len(blocks):
            raise UsageError(
                f"arm_blocks={blocks!r} must be a count of leading blocks, "
                f"or distinct block indices from 0 to {depth - 1}."
            )
        return sorted(blocks)


class BankFilter(nn.Module):
    """Filters each position with its own mix of a fixed bank of Gaussians and DoGs."""

    bank: Tensor

    def __init__(self, channels: int, options: ARMOptions, border: str, **factory: Any) -> None:
        super().__init__()
        self.size = size = int(options.arm_kernel_size)
        self.dog_count = int(options.arm_dog_count)
        self.seed = int(options.arm_seed)
        self.border = border
        count = options.arm_bank_size
        self.register_buffer("bank", torch.empty(count, size, size, **factory))
        # Bare parameters, not nn.Linear: hosts re-initialise every Linear from the global RNG.
        self.estimator_weight = nn.Parameter(torch.empty(count, channels, **factory))
        self.estimator_bias = nn.Parameter(torch.empty(count, **factory))

    def initial_state(self) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(self.seed)
        bank = sample_bank(self.size, len(self.bank), self.dog_count, generator)
        noise = torch.randn(
            self.estimator_weight.shape, generator=generator, dtype=bank.dtype, device="cpu"
        )
        return {
            "bank": bank,
            "estimator_weight": 0.02 * noise,
            "estimator_bias": bank.new_zeros(len(bank)),
        }

    def kernels(self, x: Tensor) -> Tensor:
        """(B, H, W, size²): each position's mix of the bank."""
        # (n, B·H·W): a softmax over so short a last dimension would not be vectorised.
        logits = torch.addmm(self.estimator_bias[:, None], self.estimator_weight, x.flatten(0, 2).T)
        parts = logits.split([self.bank.shape[0] - self.dog_count, self.dog_count])
        # Gaussians sum to 1 and DoGs to 0, so every mix leaves a constant map as it is.
        mix = torch.cat([parts[0].softmax(0), parts[1].tanh()])
        taps = self.size * self.size
        return (mix.T @ self.bank.flatten(1)).view(x.shape[0], x.shape[1], x.shape[2], taps)

    def forward(self, x: Tensor, shift: tuple[int, int] = (0, 0)) -> Tensor:
        return filter_per_position(x, self.kernels(x), self.size, self.border, shift)

    def extra_repr(self) -> str:
        return f"size={self.size}, kernels={len(self.bank)}, dogs={self.dog_count}"


class KernelFilter(nn.Module):
    """One fixed Gaussian, or a learned depthwise convolution that starts as that Gaussian."""

    def __init__(self, channels: int, options: ARMOptions, border: str, **factory: Any) -> None:
        super().__init__()
        self.size = size = int(options.arm_kernel_size)
        self.border = border
        if options.arm_filter == "learned":
            self.kernel = nn.Parameter(torch.empty(channels, size, size, **factory))
        else:
            self.register_buffer("kernel", torch.empty(1, size, size, **factory))

    def initial_state(self) -> dict[str, Tensor]:
        # θ, γ, σ₁, σ₂: round, with a deviation of one kernel radius.
        shape = torch.tensor([[0, self.size // 2, 1, 1]], dtype=torch.float64, device="cpu")
        return {"kernel": gaussian_kernels(self.size, shape).repeat(len(self.kernel), 1, 1)}

    def forward(self, x: Tensor, shift: tuple[int, int] = (0, 0)) -> Tensor:
        return filter_per_channel(x, self.kernel, self.border, shift)

    def extra_repr(self) -> str:
        return f"size={self.size}, learned={isinstance(self.kernel, nn.Parameter)}"


class ARM(nn.Module):
    """``scale * (x + gate * (filter(x) - x))``, with a gate and a scale per channel.

    It starts open (gate 1). Closed (gate 0, scale 1) it returns its input.

    >>> ARM(16)(torch.ones(2, 5, 7, 16)).allclose(torch.tensor(1.0))
    True
    """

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
        self.gate = nn.Parameter(torch.empty(channels, device=device, dtype=dtype))
        self.scale = nn.Parameter(torch.empty(channels, device=device, dtype=dtype))
        self.reset_parameters()

    def initial_state(self, gate: float) -> dict[str, Tensor]:
        """An untrained state dict on the CPU. It depends on the options alone."""
        ones = torch.ones(len(self.gate), device="cpu")
        state = {f"filter.{name}": value for name, value in self.filter.initial_state().items()}
        return {"gate": gate * ones, "scale": ones, **state}

    def reset_parameters(self, gate: float = 1.0) -> None:
        own = self.state_dict()
        for name, value in self.initial_state(gate).items():
            own[name].copy_(value)

    def forward(self, x: Tensor, shift: tuple[int, int] = (0, 0)) -> Tensor:
        """With a Swin block's cyclic `shift`, filter the map as it was before that was undone."""
        x = x.contiguous()  # once, where a ViT's prefix tokens lie between the samples
        filtered = self.filter(x, (0, 0) if self.filter.border == "circular" else shift)
        filtered_share = self.scale * self.gate
        kept = x * (self.scale - filtered_share).to(x.dtype)
        return torch.addcmul(kept, filtered, filtered_share.to(x.dtype))
