import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from arm_plugin.layers.arm import ARM, ARMOptions
from tests import reference

FILTERS = ["bank", "gaussian", "learned"]
shapes = st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9), st.integers(1, 6))
options = st.builds(
    ARMOptions,
    arm_filter=st.sampled_from(FILTERS),
    arm_kernel_size=st.sampled_from([3, 5]),
    arm_bank_size=st.integers(3, 9),
    arm_dog_count=st.integers(0, 2),
    arm_seed=st.integers(0, 99),
)
borders = st.sampled_from(["replicate", "circular"])


def trained(channels, options, border="replicate"):
    arm = ARM(channels, options, border, dtype=torch.float64)
    for parameter in arm.parameters():
        parameter.data.normal_()
    return arm


@given(shapes, options, borders, st.booleans())
def test_equals_scipy(shape, options, border, with_gradients):
    arm, x = trained(shape[-1], options, border), torch.randn(shape, dtype=torch.float64)
    with torch.set_grad_enabled(with_gradients):
        torch.testing.assert_close(arm(x), reference.arm(arm, x))


@given(shapes, options)
def test_a_constant_map_stays_constant(shape, options):
    arm = ARM(shape[-1], options)
    if options.arm_filter == "bank":
        arm.filter.estimator_weight.data.normal_()
    x = torch.randn(shape[-1]).expand(shape)
    torch.testing.assert_close(arm(x), x)


@given(shapes, options)
def test_closed_it_returns_its_input_exactly(shape, options):
    arm, x = ARM(shape[-1], options), torch.randn(shape)
    arm.load_state_dict(arm.initial_state(gate=0.0))
    assert torch.equal(arm(x), x)


@given(shapes, options, st.tuples(st.integers(-9, 9), st.integers(-9, 9)))
def test_a_circular_border_makes_it_equivariant(shape, options, shift):
    arm, x = trained(shape[-1], options, "circular"), torch.randn(shape, dtype=torch.float64)
    torch.testing.assert_close(arm(x.roll(shift, (1, 2))), arm(x).roll(shift, (1, 2)))


@pytest.mark.parametrize("arm_filter", FILTERS)
@pytest.mark.parametrize("border", ["replicate", "circular"])
def test_first_and_second_gradients(arm_filter, border):
    arm = trained(2, ARMOptions(arm_filter, arm_bank_size=3, arm_dog_count=1), border)
    parameters = dict(arm.named_parameters())

    def run(x, *values):
        return torch.func.functional_call(arm, dict(zip(parameters, values, strict=True)), x)

    inputs = (
        torch.randn(2, 3, 2, 2, dtype=torch.float64, requires_grad=True),
        *parameters.values(),
    )
    assert torch.autograd.gradcheck(run, inputs)
    assert torch.autograd.gradgradcheck(run, inputs)


def test_the_bank_comes_from_arm_seed_alone_and_is_saved():
    before = torch.get_rng_state()
    first = ARM(4).state_dict()["filter.bank"]
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(5)
    assert torch.equal(ARM(4).filter.bank, first)
    assert not torch.equal(ARM(4, ARMOptions(arm_seed=1)).filter.bank, first)


@pytest.mark.parametrize("arm_filter", FILTERS)
def test_reset_parameters_restores_a_module_from_the_meta_device(arm_filter):
    arm = ARM(4, ARMOptions(arm_filter), device="meta").to_empty(device="cpu")
    arm.reset_parameters()
    torch.testing.assert_close(arm.state_dict(), ARM(4, ARMOptions(arm_filter)).state_dict())
