import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from arm_plugin.layers.aps import APSOptions, SampledMaxPool2d, Sampler, SamplingOptions
from arm_plugin.ops.phase import CRITERIA
from tests import reference

shapes = st.tuples(st.integers(1, 3), st.integers(1, 6), st.integers(1, 11), st.integers(1, 11))
blurs = st.sampled_from([1, 2, 3, 5])
paddings = st.sampled_from(["circular", "zeros"])


def noise(shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(7))


@given(shapes, st.integers(1, 4), blurs, paddings, st.sampled_from(CRITERIA))
def test_output_selection_is_blur_then_algorithm_1(shape, stride, blur, padding, criterion):
    x = noise(shape)
    found, phases = Sampler(stride, APSOptions(blur, padding, criterion, "output"))(x)
    blurred = reference.blur(x, blur, padding)
    best = [reference.best_phase(sample, stride, criterion) for sample in blurred]
    # Norms, not phases, are compared: a blur that wraps a tiny map makes phases tie.
    order = reference.NORMS[criterion][0]
    norms = [
        part.flatten(1).norm(order, 1)
        for part in (found, reference.components(blurred, best, stride))
    ]
    torch.testing.assert_close(*norms)
    torch.testing.assert_close(found, reference.components(blurred, phases.tolist(), stride))


@given(shapes, st.integers(2, 3), st.sampled_from([2, 3, 5]), paddings)
def test_without_aps_it_is_the_low_pass_baseline(shape, stride, blur, padding):
    x = noise(shape)
    found, phase = Sampler(stride, SamplingOptions(blur, padding))(x)
    assert phase is None
    torch.testing.assert_close(found, reference.blur(x, blur, padding)[..., ::stride, ::stride])


@given(shapes, blurs, paddings)
def test_pooling_on_the_inputs_phase_is_dense_pooling_subsampled(shape, blur, padding):
    x = noise(shape) - 3
    mode = {"mode": "circular"} if padding == "circular" else {"value": -torch.inf}
    dense = torch.max_pool2d(torch.nn.functional.pad(x, [1] * 4, **mode), 3, 1)
    best = [reference.best_phase(sample, 2, "l2") for sample in x]
    pool = SampledMaxPool2d(3, Sampler(2, APSOptions(blur, padding, aps_select="input")))
    torch.testing.assert_close(
        pool(x), reference.components(reference.blur(dense, blur, padding), best, 2)
    )


@pytest.mark.parametrize("padding", ["circular", "zeros"])
@pytest.mark.parametrize("blur", [1, 2, 5])
@pytest.mark.parametrize("select", ["input", "output"])
def test_gradients(padding, blur, select):
    sampler = Sampler(2, APSOptions(blur, padding, aps_select=select))

    def sample(x):
        phase = sampler.input_phase(x)
        y, phase = sampler(x, phase)
        return y, sampler.shortcut(x, phase, False)

    assert torch.autograd.gradcheck(sample, noise((2, 2, 6, 5)).requires_grad_())
