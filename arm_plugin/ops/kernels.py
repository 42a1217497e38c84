"""Gaussian kernels and the Gaussian/DoG bank."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

SHARPEST_GAMMA = 0.25
FLATTEST_GAMMA_PER_RADIUS = 3.0
SIGMA_RANGE = (0.75, 1.25)
THETA_RANGE = (0.0, math.pi)


def gaussian_kernels(size: int, parameters: Tensor) -> Tensor:
    """Turn rows of (θ, γ, σ₁, σ₂) into (n, size, size) kernels that sum to 1.

    The covariance is γ²·U(θ)·diag(σ₁², σ₂²)·U(θ)ᵀ over (column, row) offsets.
    """
    theta, gamma, sigma1, sigma2 = parameters.T[..., None, None]
    columns = torch.arange(size, dtype=parameters.dtype, device=parameters.device) - size // 2
    rows = columns[:, None]
    along = (columns * theta.cos() + rows * theta.sin()) / (gamma * sigma1)
    across = (rows * theta.cos() - columns * theta.sin()) / (gamma * sigma2)
    density = torch.exp(-0.5 * (along**2 + across**2))
    return density / density.sum((1, 2), keepdim=True)


def sample_gaussians(
    count: int,
    size: int,
    generator: torch.Generator,
    theta: Sequence[float] = THETA_RANGE,
    gamma: Sequence[float] | None = None,
    sigma: Sequence[float] = SIGMA_RANGE,
) -> Tensor:
    """Draw (count, 4) rows of (θ, γ, σ₁, σ₂) from these intervals, from sharpest to flattest."""
    draws = torch.rand(count, 4, generator=generator, dtype=torch.float64, device="cpu")
    # One γ from each of `count` equal slices of the log range, so that every seed spans it.
    position = (torch.arange(count, device="cpu") + draws[:, 1]) / count
    sharpest, flattest = gamma or (SHARPEST_GAMMA, FLATTEST_GAMMA_PER_RADIUS * (size // 2))
    gammas = sharpest * (flattest / sharpest) ** position
    sigmas = sigma[0] + (sigma[1] - sigma[0]) * draws[:, 2:]
    return torch.column_stack([theta[0] + (theta[1] - theta[0]) * draws[:, 0], gammas, sigmas])


def sample_bank(
    size: int, bank_size: int, dog_count: int, generator: torch.Generator, **intervals: Any
) -> Tensor:
    """Draw (bank_size, size, size) kernels: Gaussians, then `dog_count` differences of two."""
    gaussians, pairs = (
        gaussian_kernels(size, sample_gaussians(count, size, generator, **intervals))
        for count in (bank_size - dog_count, 2 * dog_count)
    )
    return torch.cat([gaussians, pairs[:dog_count] - pairs[dog_count:]])


def frequency_response(kernels: Tensor, points: int) -> Tensor:
    """The (n, points, points) magnitudes of the gains of (n, k, k) kernels.

    Both axes run from -1/2 to 1/2 cycles per cell.
    """
    frequencies = torch.linspace(-0.5, 0.5, points, dtype=torch.float64)
    waves = torch.exp(-2j * math.pi * frequencies[:, None] * torch.arange(kernels.shape[-1]))
    return (waves @ kernels.cpu().to(waves.dtype) @ waves.T).abs()
