import pytest
import torch

from fsod.training.update_rules import AdamW, Muon, NesterovSgd


def make_tensor(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("create_rule", "create_reference"),
    [
        (
            lambda weight: AdamW(weight, (0.9, 0.99), 0.1),
            lambda weights: torch.optim.AdamW(weights, 0.01, (0.9, 0.99), weight_decay=0.1),
        ),
        (
            lambda weight: NesterovSgd(weight, 0.9, 0.1),
            lambda weights: torch.optim.SGD(weights, 0.01, 0.9, weight_decay=0.1, nesterov=True),
        ),
    ],
    ids=["adamw", "sgd"],
)
def test_update_rule_matches_pytorch(create_rule, create_reference):
    actual, expected = make_tensor(5, 4), make_tensor(5, 4)
    rule, reference = create_rule(actual), create_reference([expected])
    for step in range(1, 6):
        expected.grad = make_tensor(5, 4, seed=step)
        rule.step(expected.grad.clone(), 0.01)
        reference.step()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (16, 4, 1, 1)])
@pytest.mark.parametrize("gradient_scale", [1e-4, 1e3])
def test_muon_descends_by_fraction_of_weight_norm(shape, gradient_scale):
    weight, initial, gradient = make_tensor(*shape), make_tensor(*shape), gradient_scale * make_tensor(*shape, seed=1)
    Muon(weight, 0.7, 0, torch.float32).step(gradient, 0.02)
    assert (weight - initial).norm() / initial.norm() == pytest.approx(0.02, rel=1e-3)
    assert ((weight - initial) * gradient).sum() < 0


def test_muon_applies_weight_decay():
    weight = make_tensor(4, 4, 1, 1)
    Muon(weight, 0.7, 0.5, torch.float32).step(torch.zeros_like(weight), 0.1)
    torch.testing.assert_close(weight, 0.95 * make_tensor(4, 4, 1, 1))


@pytest.mark.parametrize(("whiten", "expected_ratio"), [(False, 0.25), (True, 0.85)])
def test_whitening_equalizes_updates_across_input_variances(whiten, expected_ratio):
    inputs = make_tensor(4, 2, 20, 20) * torch.tensor([1.0, 0.5]).view(1, 2, 1, 1)
    weight = torch.ones(1, 2, 1, 1, requires_grad=True)
    rule = Muon(weight, 0, 0, torch.float32)
    if whiten:
        rule.fit_whitening(inputs)
    rule.step(torch.autograd.grad(torch.conv2d(inputs, weight).square().mean(), weight)[0], 0.1)
    high_variance_update, low_variance_update = (1 - weight).flatten().tolist()
    assert low_variance_update / high_variance_update == pytest.approx(expected_ratio, abs=0.08)
