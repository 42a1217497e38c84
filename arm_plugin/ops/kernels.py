"""Gaussian kernels and the Gaussian/DoG bank."""

import math

import torch
from torch import Tensor

SHARPEST_GAMMA = 0.25
FLATTEST_GAMMA_PER_RADIUS = 3.0
SIGMA_RANGE = (0.75, 1.25)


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


def sample_gaussians(count: int, size: int, generator: torch.Generator) -> Tensor:
    """Draw (count, 4) rows of (θ, γ, σ₁, σ₂), from sharpest to flattest."""
    draws = torch.rand(count, 4, generator=generator, dtype=torch.float64, device="cpu")
    # One γ from each of `count` equal slices of the log range, so that every seed spans it.
    position = (torch.arange(count, device="cpu") + draws[:, 1]) / count
    span = FLATTEST_GAMMA_PER_RADIUS * (size // 2) / SHARPEST_GAMMA
    gamma = SHARPEST_GAMMA * span**position
    sigmas = SIGMA_RANGE[0] + (SIGMA_RANGE[1] - SIGMA_RANGE[0]) * draws[:, 2:]
    return torch.column_stack([math.pi * draws[:, 0], gamma, sigmas])


def sample_bank(size: int, bank_size: int, dog_count: int, generator: torch.Generator) -> Tensor:
    """Draw (bank_size, size, size) kernels: Gaussians, then `dog_count` differences of two."""
    gaussians = gaussian_kernels(size, sample_gaussians(bank_size - dog_count, size, generator))
    pairs = gaussian_kernels(size, sample_gaussians(2 * dog_count, size, generator))
    return torch.cat([gaussians, pairs[:dog_count] - pairs[dog_count:]])
