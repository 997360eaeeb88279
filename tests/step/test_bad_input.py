"""Bad input gets an error that names the thing and the fix."""

import dataclasses
import types

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import gradsync as gs
from tests.reference import refused

PARAMS = {"encoder": {"w": torch.ones(2)}, "head": torch.ones(2)}
LEARNED = torch.ones((), requires_grad=True)


def two(p):
    return {"loss1": p["head"].sum(), "loss2": p["encoder"]["w"].sum()}


@dataclasses.dataclass
class Unregistered:
    w: torch.Tensor


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stop": {"loss_2": "a"}}, ["stop names the loss 'loss_2'", "'loss1' and 'loss2'", "mean 'loss2'?"]),
        ({"weights": {"cls": 1}}, ["weights names the loss 'cls'", "'loss1'"]),
        ({"masks": {"head": True}}, ["masks names the loss 'head'", "names of losses"]),
        ({"weights": [1, 2]}, ["sequence of 2", "dict of weights"]),
        ({"weights": {"loss1": LEARNED}}, ["weights['loss1'] requires grad", "inside fn"]),
        ({"weights": {"loss1": torch.ones(2)}}, ["weights['loss1']", "0-d"]),
        ({"weights": 0.5}, ["weights is a float", "dict"]),
        ({"stop": {"loss1": 3}}, ["stop['loss1']", "gs.tag"]),
        ({"masks": {"loss1": {"head": True}}}, ["masks['loss1']", "'encoder.w'", "gs.mask"]),
        ({"masks": {"loss1": {"haed": True, "encoder": True}}}, ["'haed'", "mean 'head'?"]),
        ({"masks": {"loss1": {"head": torch.ones(3), "encoder": True}}}, ["'head'", "[3]", "broadcasts"]),
        ({"masks": {"loss1": "head"}}, ["'head'", "a bool"]),
        ({"masks": {"loss1": LEARNED}}, ["requires grad"]),
        ({"unused": "skip"}, ["unused is 'skip'", "'zeros'"]),
        ({"wire_dtype": torch.int8}, ["wire_dtype", "torch.bfloat16"]),
        ({"loss_scale": 0}, ["loss_scale", "positive"]),
        ({"has_aux": True}, ["(losses, aux)", "dict"]),
        ({"has_state": True}, ["argument 1 is the state"]),
        ({"argnums": 1}, ["argnums is 1", "1 positional"]),
        ({"argnums": (0, 0)}, ["twice"]),
        ({"argnums": "params"}, ["argnums is 'params'"]),
        ({"group": "world"}, ["group is 'world'"]),
    ],
)
def test_options(engine, options, words):
    with refused(*words):
        gs.value_and_grad(two, engine=engine, **options)(PARAMS)


def test_a_misplaced_state():
    def fn(w, state):
        return w.sum(), state

    with refused("the state", "by position"):
        gs.grad(fn, has_state=True)(torch.ones(2), state={})
    with refused("the state", "argnums=-1 points to it"):
        gs.grad(fn, has_state=True, argnums=-1)(torch.ones(2), {})


def test_an_unknown_option():
    with pytest.raises(TypeError, match="Did you mean 'weights'"):
        gs.grad(two, weight={})


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda w: {"cls": w}, ["'cls' has shape [2]", ".mean()"]),
        (lambda w: (w.sum(), "text"), ["'1' is a str", "has_aux"]),
        (lambda w: w.sum() * 1j, ["complex", ".real"]),
        (lambda w: {}, ["no loss", "None"]),
        (lambda w: {"a.b": w[0], "a": {"b": w[1]}}, ["two losses named 'a.b'"]),
        (lambda w: {"box": gs.Mean(w[0], w[1])}, ["count of 'box' depends on the parameters"]),
        (lambda w: gs.Mean(w[0], -1), ["count of 'loss' is -1"]),
        (lambda w: gs.Mean(w[0], torch.ones(2)), ["count of 'loss' has shape [2]"]),
        (lambda w: gs.Mean({"a": gs.Mean(w[0], 1)}, 1), ["'a' is a gs.Mean inside"]),
        (lambda w: gs.grad(torch.sum)(w).sum(), ["inside another transform", "sync=False"]),
    ],
)
def test_losses(engine, fn, words):
    with refused(*words):
        gs.grad(fn, engine=engine)(torch.ones(2))


@pytest.mark.parametrize(
    ("params", "words"),
    [
        (Unregistered(torch.ones(2)), ["Unregistered", "register"]),
        (nn.Linear(2, 2).parameters(), ["generator", "dict"]),
        ({"a": torch.ones(1), "b": torch.ones(1, device="meta")}, ["'a' is on cpu", "'b' is on meta"]),
        ({"w": torch.ones(1), "n": types.SimpleNamespace(layers=[torch.ones(1)])}, ["'n'", "register"]),
        (torch.arange(3), ["no floating"]),
        (gs.Microbatches([]), ["Microbatches", "sync=False"]),
    ],
)
def test_parameters(params, words):
    with refused(*words):
        gs.grad(lambda p: 0.0)(params)


def test_a_module_in_place_of_the_function():
    with refused("Linear", "def loss(model, batch)"):
        gs.grad(nn.Linear(2, 2))


def test_a_glob_that_matches_nothing():
    with refused("only='encoder'", "'encoder.w'", "mean 'encoder.*'?"):
        gs.mask(PARAMS, only="encoder")


def test_inference_mode(engine):
    with torch.inference_mode(), refused("inference_mode", "gs.evaluate"):
        gs.grad(two, engine=engine)(PARAMS)


class OldStyle(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


def by_hand(w):
    x = torch.ones(()).requires_grad_()
    return torch.autograd.grad(w * w * x, x, create_graph=True)[0]


@pytest.mark.parametrize(
    "fn",
    [
        OldStyle.apply,
        lambda w: torch.utils.checkpoint.checkpoint(torch.square, w, use_reentrant=False),
        by_hand,
        lambda w: w * w + 0 * float(w.detach().numpy()),
    ],
)
def test_what_torch_func_refuses_runs_under_autograd(fn):
    with refused('engine="autograd"'):
        gs.grad(fn, engine="func")(torch.tensor(3.0))
    assert gs.grad(fn, engine="autograd")(torch.tensor(3.0)) == 6
    assert gs.grad(fn)(torch.tensor(3.0)) == 6


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    "make_input", [lambda w: w, torch.ones_like, lambda w: torch.ones((), requires_grad=True)]
)
def test_reentrant_checkpoints(make_input):
    def fn(w):
        return w + torch.utils.checkpoint.checkpoint(lambda x: x * w, make_input(w), use_reentrant=True)

    with refused("use_reentrant=False"):
        gs.grad(fn, engine="autograd")(torch.tensor(3.0))


def test_a_penalty_through_a_function_that_is_once_differentiable():
    def fn(w):
        return w + gs.penalties.r1(lambda x: w * OldStyle.apply(x * w), torch.ones(2))

    with refused("once_differentiable"):
        gs.grad(fn, engine="autograd")(torch.tensor(3.0))
