import torch

from arm_plugin.steadying.optimizer import RotatedAdam


def fitted(optimizer_class, inputs, steps=60):
    """The squared error of each weight that is left, after a fit of a linear map."""
    weight = torch.ones(16, inputs.shape[1], requires_grad=True)
    start = torch.randn(weight.shape, generator=torch.Generator().manual_seed(1))
    optimizer = optimizer_class([dict(params=[weight], lr=0.1)])
    for _ in range(steps):
        (inputs @ (weight - start).T).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return (weight - start).square().mean()


def test_it_outruns_adam_on_inputs_with_a_shared_offset():
    inputs = torch.randn(200, 8, generator=torch.Generator().manual_seed(0)) + 5
    assert fitted(RotatedAdam, inputs) < 0.3 * fitted(torch.optim.Adam, inputs)


def test_a_vector_moves_as_under_adam():
    ours, theirs = (torch.zeros(5, requires_grad=True) for _ in range(2))
    optimizers = [
        RotatedAdam([dict(params=[ours], lr=0.1)]),
        torch.optim.Adam([theirs], 0.1, (0.9, 0.99), 1e-10),
    ]
    for gradient in torch.randn(12, 5, generator=torch.Generator().manual_seed(0)):
        ours.grad = theirs.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_no_step_explodes_when_the_gradients_find_new_directions():
    weight, generator = torch.zeros(4, 30, requires_grad=True), torch.Generator().manual_seed(0)
    optimizer = RotatedAdam([dict(params=[weight], lr=1.0)])
    for step in range(24):
        weight.grad = torch.zeros(4, 30)
        weight.grad[step % 4] = torch.randn(30, generator=generator)
        before = weight.detach().clone()
        optimizer.step()
        assert (weight - before).square().mean() < 4
