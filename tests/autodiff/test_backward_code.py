"""The user's code in the backward pass: hooks, and Functions that add or hide a gradient."""

import pytest
import torch
from torch import nn

import gradsync as gs
from tests.autodiff.test_reentry import Reentrant, two_layers
from tests.modules.test_functional import moved
from tests.reference import SideLoss, assert_exact, module_grads, randn, refused


def test_a_parameters_hook_runs_once_on_its_whole_gradient(engine):
    model, x = nn.Linear(3, 3).double(), randn(4, 3)
    params, apply = gs.functional(model)
    params, twin = moved(model, params)
    step = gs.grad(lambda p: apply(p, apply(p, x)).square().sum() + p["weight"].sum(), engine=engine)
    step(params)
    handles = [m.weight.register_hook(lambda grad: grad.clamp(-1, 1) + 1) for m in (model, twin)]
    for _ in range(2):
        twin.zero_grad()
        (twin(twin(x)).square().sum() + twin.weight.sum()).backward()
        assert_exact(step(params), module_grads(twin))
        for handle in handles:
            handle.remove()


def test_a_hook_runs_on_each_ranks_own_gradient(ranks, engine):
    def work(world):
        model = nn.Embedding(3, 1)
        model.weight.register_hook(lambda grad: grad * (torch.arange(3) == world.rank)[:, None])
        params, apply = gs.functional(model)
        return gs.grad(lambda p: apply(p, torch.arange(3)).sum(), engine=engine)(params)["weight"].tolist()

    assert ranks(2, work) == [[[0.5], [0.5], [0]]] * 2


def test_hooks_when_the_tree_holds_the_parameters_themselves_and_outside_a_transform(engine):
    model = nn.Linear(1, 1)
    model.bias.register_hook(lambda grad: 3 * grad)
    (params, apply), own = gs.functional(model), dict(model.named_parameters())
    assert gs.grad(lambda p: apply(p, torch.ones(1)), engine=engine)(own)["bias"] == 3
    assert gs.grad(lambda p: p["bias"], engine=engine)(own)["bias"] == 3
    params["bias"].requires_grad_()
    for total in (3, 6):
        apply(params, torch.ones(1)).backward()
        assert params["bias"].grad == total


def test_a_post_accumulate_hook_is_an_error(engine):
    model = nn.Linear(1, 1)
    model.bias.register_post_accumulate_grad_hook(print)
    params, apply = gs.functional(model)
    with refused("'bias'", "would not run", "the module itself"):
        gs.grad(lambda p: apply(p, torch.ones(1)), engine=engine)(params)


def test_a_tensors_hook_that_reads_the_module_sees_the_given_parameters(engine):
    def forward(m):
        h = m[0](torch.ones(3, dtype=torch.float64))
        h.register_hook(lambda grad: grad * m[1].bias.detach())
        return m[1](h).sum()

    model = two_layers()
    params, apply = gs.functional(model)
    params, twin = moved(model, params)
    forward(twin).backward()
    assert_exact(gs.grad(lambda p: apply.call(p, forward), engine=engine)(params), module_grads(twin))


def routed(p):
    y = SideLoss.apply(p["w"], p["router"].square().sum())
    return {"a": y.sum(), "b": y.square().sum()}


ROUTED = {"w": torch.ones(2), "router": torch.ones(2)}


def test_an_injected_gradient_is_right_in_one_pass_and_an_error_otherwise(engine):
    assert gs.grad(routed, engine=engine)(ROUTED)["router"].tolist() == [2, 2]
    with refused("SideLoss", "each of the backward passes"):
        gs.value_and_jacobian(routed, engine=engine)(ROUTED)
    with refused("SideLoss", "loss scale"):
        gs.grad(routed, loss_scale=gs.LossScale(), engine=engine)(ROUTED)


def test_an_ordinary_function_is_not_taken_for_one_that_injects(engine):
    class Reverse(SideLoss):
        @staticmethod
        def backward(ctx, grad):
            return -grad / grad.norm(), None

    def losses(w):
        y = Reverse.apply(w, w.sum())
        return y.sum(), 2 * y.sum()

    assert gs.value_and_jacobian(losses, engine=engine)(torch.ones(1))[1].combine([1, 1]) == -2


@pytest.mark.parametrize("engine", ["auto", "autograd"])
def test_a_reversible_layer_with_no_parameter_before_it_is_an_error(engine):
    params, apply = gs.functional(two_layers())
    step = gs.grad(lambda p, x: apply.call(p, lambda m: m[1](Reentrant.apply(x, m[0]))).sum(), engine=engine)
    with refused("'0.", "the module itself"):
        step(params, randn(4, 3).requires_grad_())


def test_a_function_that_is_given_an_unused_parameter_hides_nothing(engine):
    def losses(p):
        scaled = SideLoss.apply(torch.ones(2), torch.ones(()))
        return {"fit": (p["w"] * scaled).sum(), "metric": SideLoss.apply(p["router"], p["w"].sum()).sum()}

    assert gs.grad(losses, weights={"metric": 0}, engine=engine)(ROUTED)["router"].tolist() == [0, 0]
