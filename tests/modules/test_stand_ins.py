"""What a module's own code sees of the tensors that stand in for its parameters."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradsync as gs
from tests.reference import assert_exact, module_grads, randn

X = randn(4, 3, seed=0)


class Branching(nn.Module):
    """Adds up whichever of its tensors are parameters, as code with an optional embedding does."""

    def __init__(self, wrap):
        super().__init__()
        self.wrap, self.rnn, self.shift = wrap, nn.GRU(3, 3), nn.Parameter(torch.ones(3))
        self.register_buffer("offset", torch.ones(3))

    def shifted(self, x):
        return sum((t for t in (self.shift, self.offset) if isinstance(t, nn.Parameter)), x).sin()

    def forward(self, x):
        extra = sum(t.sum() for t in self.rnn.parameters() if isinstance(t, nn.Parameter))
        return self.wrap(self.shifted, self.rnn(x)[0]).sum() + extra


WRAPS = {
    "plain": lambda f, x: f(x),
    "gs.checkpoint": gs.checkpoint,
    "torch checkpoint": lambda f, x: checkpoint(f, x, use_reentrant=False),
}


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_a_forward_pass_that_asks_for_parameters_finds_them(wrap):
    model = Branching(wrap).double()
    twin, (params, apply) = copy.deepcopy(model), gs.functional(model)
    twin(X).backward()
    for loss in (lambda p: apply(p, X), lambda p: apply.call(p, lambda m: m(X))):
        step = gs.grad(loss)
        for _ in range(2):
            assert_exact(step(params), module_grads(twin))
    with torch.no_grad():
        assert_exact(apply(params, X), twin(X))
    assert_exact(gs.evaluate(apply)(params, X), twin(X))
    assert not any(map(vars, params.values()))


def test_an_alias_of_a_stand_in_is_not_registered_with_the_module(engine):
    def loss(model):
        model.alias = model[0].weight
        return (X @ model.alias.T).sum()

    model = nn.Sequential(nn.Linear(3, 1, bias=False)).double()
    params, apply = gs.functional(model)
    grads = gs.grad(lambda p: apply.call(p, loss), engine=engine)(params)
    assert_exact(grads, {"0.weight": X.sum(0, keepdim=True)})
    assert list(model.state_dict()) == ["0.weight"]


def test_a_compiled_submodule_is_not_compiled_again_on_every_step():
    torch.compiler.reset()  # Dynamo remembers the wrapper of compiled modules from other tests.
    graphs, layer = [], nn.Sequential(nn.Linear(3, 1, bias=False)).double()
    model = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    params, apply = gs.functional(model)
    step = gs.grad(lambda p: apply.call(p, lambda m: m(X)).sum(), engine="autograd")
    for _ in range(6):
        assert_exact(step(params), {"_orig_mod.0.weight": X.sum(0, keepdim=True)})
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_step_that_asks_for_parameters_finds_them():
    model = Branching(None).double()
    del model.rnn
    params, apply = gs.functional(model)
    step = gs.grad(lambda p: apply.call(p, lambda m: m.shifted(X)).sum(), compile=True)
    assert_exact(step(params)["shift"], (X + 1).cos().sum(0))


def test_a_compiled_apply_takes_computed_tensors_for_parameters_too(graphs):
    model = Branching(None).double()
    del model.rnn
    params, apply = gs.functional(model)

    def shifted(p):
        return apply.call({"shift": 2 * p["shift"]}, lambda m: m.shifted(X)).sum()

    step = gs.jit(lambda p: (shifted(p), gs.grad(shifted)(p)["shift"]))
    assert_exact(step(params), ((X + 2).sin().sum(), 2 * (X + 2).cos().sum(0)))
    assert step.explain().eager == {}
