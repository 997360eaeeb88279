"""A stopped tag acts as `detach()` for its loss, at the cost of one pass over the trunk."""

import pytest
import torch

import gradsync as gs
from tests.reference import assert_exact, counting, plain_grad, randn, refused


def attention(p, tag):
    h = p["trunk"].tanh()
    pooled = tag((h @ p["score"]).softmax(0), "a_ij") @ tag(h @ p["value"], "e_ijk")
    return {"loss1": pooled.sin().sum(), "loss2": pooled.square().sum(), "loss3": pooled.exp().sum()}


def with_detach(model, stop, params):
    def total(p):
        losses = model(p, lambda x, tag: x)
        return sum(model(p, lambda x, t, n=n: x.detach() if t in stop.get(n, ()) else x)[n] for n in losses)

    return plain_grad(total, params)


@pytest.fixture
def params():
    return {"trunk": randn(4, 3), "score": randn(3), "value": randn(3, 2)}


@pytest.mark.parametrize(
    "stop",
    [
        {"loss2": ["a_ij"]},
        {"loss1": ["e_ijk"], "loss2": ["a_ij"]},
        {"loss1": ["a_ij"], "loss2": ["a_ij"], "loss3": ["a_ij", "e_ijk"]},
    ],
)
def test_stops_equal_detach_and_walk_the_trunk_once(engine, params, stop):
    with counting() as ops:
        grads = gs.grad(lambda p: attention(p, gs.tag), stop=stop, engine=engine)(params)
    assert_exact(grads, with_detach(attention, stop, params))
    assert ops["tanh_backward"] == 1


def test_one_name_on_a_chain_of_tensors_changed_in_place(engine):
    def model(p, tag):
        h = p["h"]
        for _ in range(3):
            h = h + tag((p["w"] @ h).sin(), "branch").clone().relu_() + tag(h * 2, "other").mul_(0.5)
        return {"a": h.sum(), "b": h.square().sum()}

    params, stop = {"w": randn(3, 3), "h": randn(3)}, {"a": ["other"], "b": ["branch"]}
    grads = gs.grad(lambda p: model(p, gs.tag), stop=stop, engine=engine)(params)
    assert_exact(grads, with_detach(model, stop, params))


class Root(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sqrt()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        return grad / (2 * ctx.saved_tensors[0])


@pytest.mark.parametrize("root", [torch.sqrt, Root.apply])
@pytest.mark.parametrize("other", [None, "w"])
def test_a_stopped_path_is_not_walked(engine, root, other):
    def fn(p):
        return {"stopped": gs.tag(root(p["w"] * p["v"]), "t") + p["w"], "other": other and p[other]}

    step = gs.grad(fn, stop={"stopped": "t"}, unused="none", engine=engine)
    assert step({"w": torch.tensor(0.0), "v": torch.tensor(1.0)}) == {"w": 2 if other else 1, "v": None}


def test_a_tag_is_the_identity_outside_a_transform():
    x = torch.ones(2, requires_grad=True)
    assert gs.tag(x, "x") is x


def test_a_tag_under_vmap():
    def fn(w):
        y = torch.vmap(lambda x: gs.tag(x * w, "t") * w)(torch.ones(2)).sum()
        return y, y

    assert gs.grad(fn, stop={1: "t"})(torch.tensor(3.0)) == 12 + 6


def test_a_tag_that_was_never_produced_is_an_error(engine):
    step = gs.grad(lambda w: gs.tag(w, "a_ij"), stop={"loss": "aij"}, engine=engine)
    for _ in range(2):
        with refused("'aij'", "Did you mean 'a_ij'"):
            step(torch.ones(()))


def test_a_tag_that_some_rank_has_produced_once_is_no_error(ranks):
    def losses(w, is_tagged, is_stopping):
        y = (gs.tag(w, "t") if is_tagged else w) * w
        return {"a": y, "b": y if is_stopping else None}

    def work(world):
        step, w = gs.grad(losses, stop={"b": "t"}), torch.ones(())
        found = [step(w, False, False)]
        with refused("'t'", "any rank"):
            step(w, False, world.rank == 0)
        return [*found, step(w, world.rank == 1, True), step(w, False, True)]

    assert ranks(2, work) == [[2, 3.5, 4]] * 2


@pytest.mark.parametrize(
    "derivative",
    [
        gs.penalties.input_grad,
        lambda f, x: torch.func.grad(f)(x),
        lambda f, x: gs.grad(f, sync=False)(x),
    ],
)
def test_a_tag_crossed_by_an_inner_derivative_cannot_be_stopped(engine, derivative):
    def fn(w):
        return derivative(lambda x: gs.tag(w * x, "t").square(), torch.ones(()))

    assert gs.grad(fn, engine=engine)(torch.tensor(3.0)) == 12
    with refused("'t'", "derivative taken inside fn", "masks"):
        gs.grad(fn, stop={"loss": "t"}, engine=engine)(torch.tensor(3.0))


def test_a_tag_beside_an_inner_derivative_can_be_stopped(engine):
    def fn(w):
        slope = gs.penalties.input_grad(lambda x: gs.tag(w * 1, "t") * w * x, torch.ones(()))
        return slope, slope

    assert gs.grad(fn, stop={1: "t"}, engine=engine)(torch.tensor(3.0)) == 6 + 3


def test_a_nested_stop_cannot_be_differentiated(engine):
    inner = gs.grad(lambda w: gs.tag(w * 1, "t") * w, stop={"loss": "t"}, sync=False, engine=engine)
    with refused("nested transform stops the tag 't'"):
        gs.grad(inner, engine=engine)(torch.tensor(3.0))


def test_a_stopped_path_inside_a_checkpoint_is_not_walked(engine):
    def fn(p):
        return gs.checkpoint(lambda x: gs.tag(Root.apply(x), "t") * p["b"], p["a"])

    step = gs.grad(fn, stop={"loss": "t"}, unused="none", engine=engine)
    assert step({"a": torch.tensor(0.0), "b": torch.tensor(1.0)}) == {"a": None, "b": 0}


def test_hooks_behind_a_stopped_tag(engine):
    def fn(p, other):
        h = p["a"] * 2
        h.register_hook(lambda grad: -grad)
        return gs.tag(h, "t") * p[other]

    step, params = gs.grad(fn, stop={"loss": "t"}, engine=engine), {"a": torch.ones(()), "b": torch.ones(())}
    assert step(params, "b") == {"a": 0, "b": 2}
    with refused("hook behind a stopped tag"):
        step(params, "a")
