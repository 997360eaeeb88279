"""Modules as functions."""

import copy
import warnings

import pytest
import torch
from torch import nn

import gradsync as gs
from tests.reference import assert_exact, assert_same_bits, module_grads, randn, refused


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body, self.lm_head = nn.Embedding(5, 3), nn.Linear(3, 3), nn.Linear(3, 5, bias=False)
        self.lm_head.weight, self.again = self.embed.weight, self.body
        self.body.bias.requires_grad_(False)
        self.register_buffer("offset", torch.ones(3))

    def encode(self, tokens):
        self.last = self.again(self.body(self.embed(tokens)).tanh()) + self.offset
        return self.last

    def forward(self, tokens):
        return self.lm_head(self.encode(tokens))


TOKENS = torch.tensor([0, 3, 3])


def moved(module, params):
    """Other parameters than the module's, and a copy of it that holds them."""
    params, twin = {name: x + 0.3 * torch.randn_like(x) for name, x in params.items()}, copy.deepcopy(module)
    gs.assign_params(twin, {name: x.clone() for name, x in params.items()})
    return params, twin


def test_params_are_the_trainable_parameters_and_share_their_memory():
    model = Tied()
    params, _ = gs.functional(model)
    assert list(params) == ["embed.weight", "body.weight"]
    assert params["body.weight"].data_ptr() == model.body.weight.data_ptr()


def test_tied_weights_and_a_submodule_registered_twice(engine):
    model = Tied().double()
    own, (params, apply) = list(model.parameters()), gs.functional(model)
    params, twin = moved(model, params)
    grads = gs.grad(lambda p: apply(p, TOKENS).sin().sum() + model.last.sum(), engine=engine)(params)
    (twin(TOKENS).sin().sum() + twin.last.sum()).backward()
    assert_exact(grads, module_grads(twin))
    assert all(now is before for now, before in zip(model.parameters(), own, strict=True))
    assert all(type(sub._parameters) is dict for sub in model.modules())
    assert_exact(model.last.detach().numpy(), twin.last.detach().numpy())


def test_the_module_is_restored_after_an_exception(engine):
    model = Tied()
    before, (params, apply) = model.state_dict(keep_vars=True), gs.functional(model)
    with pytest.raises(IndexError):
        gs.grad(lambda p: apply(p, TOKENS + 9).sum(), engine=engine)(params)
    assert all(x is before[name] for name, x in model.state_dict(keep_vars=True).items())


def old_style(wrap):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return wrap(nn.Linear(3, 3).double())


@pytest.mark.parametrize("make", [lambda: nn.LSTM(3, 3).double(), lambda: old_style(nn.utils.weight_norm)])
def test_modules_that_derive_attributes_from_their_parameters(engine, make):
    model, twin, x = make(), make(), randn(4, 3)
    (_, apply), (params, _), before = gs.functional(model), gs.functional(twin), model(x)[0]
    grads = gs.grad(lambda p: apply(p, x)[0].sum(), engine=engine)(params)
    twin(x)[0].sum().backward()
    assert_exact(grads, module_grads(twin))
    assert_exact(model(x)[0], before)


@pytest.mark.parametrize("copied", [False, True])
def test_calling_the_module_directly_is_an_error(engine, copied):
    model = Tied()
    params, apply = gs.functional(model)
    params = moved(model, params)[0] if copied else params

    def partly(p, head=model.lm_head):
        return head(apply.call(p, lambda m: m.encode(TOKENS))).sum()

    step = gs.grad(partly, engine=engine)
    for _ in range(2):
        with refused("'lm_head.weight'", "apply.call"):
            step(params)
    with refused("'body.weight'"):
        gs.grad(lambda p: model(TOKENS).sum(), engine=engine)(params)
    step(params, torch.no_grad()(model.lm_head))
    step(params, Tied().lm_head)


NORMS = {
    "batch norm": lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, momentum=None), nn.Tanh()),
    "spectral norm": lambda: nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)), nn.Tanh()
    ),
    "older spectral norm": lambda: nn.Sequential(old_style(nn.utils.spectral_norm), nn.Tanh()),
}


@pytest.mark.parametrize("make", NORMS.values(), ids=NORMS)
def test_state_over_several_forwards_and_inside_a_derivative(engine, make):
    model, (real, fake) = make().double(), randn(2, 5, 3)
    untouched, (params, state, apply) = copy.deepcopy(model), gs.functional_with_state(model)
    first_params, first_state, (params, twin) = params, state, moved(model, params)

    def fn(p, state):
        first, state = apply(p, state, real)
        second, state = apply(p, state, fake)
        penalty, state = gs.penalties.r1(lambda x: apply(p, state, x), real + fake, has_aux=True)
        return (first.sum(), second.square().sum(), penalty), state

    for _ in range(2):
        grads, state = gs.grad(fn, has_state=True, engine=engine)(params, state)
        twin.zero_grad()
        twin(real).sum().backward()
        twin(fake).square().sum().backward()
        x = (real + fake).requires_grad_()
        (torch.autograd.grad(twin(x).sum(), x, create_graph=True)[0].square().sum() / 10).backward()
        assert_exact((grads, state), (module_grads(twin), dict(twin.named_buffers())))
    gs.assign_params(model, first_params, first_state)
    assert_same_bits([copy.deepcopy(model).state_dict(), untouched.state_dict()])


class Quiet(nn.Linear):
    """Writes its buffer in a way that leaves no mark."""

    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        return nn.functional.batch_norm(x, self.mean, torch.ones_like(self.mean), training=self.training)


@pytest.mark.parametrize("make", [*NORMS.values(), Quiet])
def test_writing_a_buffer_without_state_is_an_error(engine, make):
    model, x = make().double().eval(), randn(5, 3)
    before, (params, apply) = copy.deepcopy(model.state_dict()), gs.functional(model)
    step = gs.grad(lambda p: apply(p, x).sum(), engine=engine)
    step(params)
    model.train()
    with refused("writes the buffer", next(model.named_buffers())[0], "gs.functional_with_state"):
        step(params)
    assert_same_bits([model.state_dict(), before])


def test_batch_norm_statistics_are_averaged_over_ranks(ranks, engine):
    x = randn(8, 3)

    def work(world):
        params, state, apply = gs.functional_with_state(nn.BatchNorm1d(3).double())
        step = gs.grad(lambda p, s: (None, apply(p, s, gs.shard(x))[1]), has_state=True, engine=engine)
        return step(params, state)[1]

    states = ranks(2, work)
    assert_same_bits(states)
    assert_exact(states[0]["running_mean"], 0.1 * x.mean(0))


def test_bad_modules_and_trees():
    params, apply = gs.functional(nn.Linear(2, 2))
    with refused("lacks 'bias'", "'b'"):
        apply({"weight": params["weight"], "b": params["bias"]}, torch.ones(2))
    with refused("params", "Tensor"):
        apply(torch.ones(2))
    with refused("lazy"):
        gs.functional(nn.LazyLinear(2))
    with refused("nn.Module", "dict"):
        gs.functional(params)
    with refused("DataParallel", ".module"):
        gs.functional(nn.DataParallel(nn.Linear(2, 2)))


def test_assign_grads_adds_copies_and_keeps_params_current():
    model = nn.BatchNorm1d(2)
    params, state, _ = gs.functional_with_state(model)
    grads = {"weight": torch.ones(2), "bias": None}
    for _ in range(2):
        gs.assign_grads(model, grads, {**state, "running_mean": torch.full((2,), 7.0)})
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert model.bias.grad is None
    found = [grads["weight"], params["weight"], model.running_mean, state["running_mean"]]
    assert [x.tolist() for x in found] == [[1, 1], [-1, -1], [7, 7], [0, 0]]


def test_assign_params_never_writes_the_old_storage():
    model = Tied()
    params, _ = gs.functional(model)
    before = copy.deepcopy(params)
    with refused("'body.weight'", "[2]", "[3, 3]"):
        gs.assign_params(model, {"embed.weight": torch.zeros(5, 3), "body.weight": torch.zeros(2)})
    assert model.embed.weight.any()
    gs.assign_params(model, {name: torch.zeros_like(x) for name, x in params.items()})
    assert not model.lm_head.weight.any()
    assert_same_bits([params, before])


def test_calling_one_of_two_modules_directly_on_copied_parameters(engine):
    body, head = nn.Linear(2, 2), nn.Linear(2, 1)
    (first, apply), (second, _) = gs.functional(body), gs.functional(head)
    params = gs.broadcast({"body": first, "head": second})
    with refused("'head.weight'"):
        gs.grad(lambda p: head(apply(p["body"], torch.ones(2))), engine=engine)(params)


def test_calling_the_module_directly_on_a_later_branch(engine):
    model = nn.Linear(1, 1)
    params, apply = gs.functional(model)
    step = gs.grad(lambda p, x: model(apply(p, x)) if x > 0 else apply(p, x), engine=engine)
    step(params, -torch.ones(1))
    with refused("'weight'"):
        step(params, torch.ones(1))


def test_a_forward_pass_may_not_write_its_parameters(engine):
    params, apply = gs.functional(nn.Embedding(4, 3, max_norm=0.1))
    with refused("changed 'weight' in place"):
        gs.grad(lambda p: apply(p, TOKENS).sum(), engine=engine)(params)


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_compiled_submodule(is_whole):
    model, x = (
        nn.Sequential(torch.compile(nn.Linear(3, 3).double(), backend="aot_eager"), nn.Tanh()),
        randn(3),
    )
    params, apply = gs.functional(model)
    step = gs.grad(lambda p: (apply(p, x) if is_whole else apply.call(p, lambda m: m(x))).sum())
    for scale in (1, 2, 3):
        scaled = {name: scale * w for name, w in params.items()}
        weight, bias = scaled.values()
        assert_exact(list(step(scaled).values())[1], 1 - (weight @ x + bias).tanh() ** 2)
