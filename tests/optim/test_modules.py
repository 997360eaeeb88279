"""A module is stepped in place, as a torch optimizer steps it."""

import copy

import pytest
import torch
from torch import nn, optim

import gradsync as gs
from gradsync._optim import skipping
from tests.distributed_leaves import gathered
from tests.optim.test_optimizer import any_device, own_part, same  # noqa: F401
from tests.optim.test_third_party import Homemade

SETTINGS = [
    (optim.AdamW, {}),
    (optim.AdamW, {"fused": True}),
    (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    (optim.Adafactor, {}),
    (Homemade, {}),
]


def make_model():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    return model


def trainable(model):
    return {name: param for name, param in model.named_parameters() if param.requires_grad}


def random_grads(model):
    return {name: torch.randn(param.shape) for name, param in trainable(model).items()}


@torch.no_grad()
def step_in_torch(inner, params, grads):
    for name, grad in grads.items():
        params[name].grad = grad.clone()
    inner.step()


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(("cls", "hyper"), SETTINGS)
def test_a_module_beside_a_plain_leaf(cls, hyper, donate):
    model, opt = make_model(), gs.optimizer(cls, lr=0.1, **hyper)
    params = {"model": model, "scale": torch.ones(2)}
    theirs = trainable(copy.deepcopy(model)) | {"scale": torch.ones(2)}
    inner, state = cls(theirs.values(), lr=0.1, **hyper), opt.init(params)
    same(own_part(state), own_part(opt.init(params | {"model": gs.functional(copy.deepcopy(model))[0]})))
    places = [(id(x), x.data_ptr()) for x in model.parameters()]
    for _ in range(3):
        grads = {"model": random_grads(model), "scale": torch.randn(2)}
        given, version = (params["scale"], own_part(state)), model[0].bias._version
        kept = copy.deepcopy(given)
        params, state = opt.step(params, grads, state, donate=donate)
        step_in_torch(inner, theirs, grads["model"] | {"scale": grads["scale"]})
        assert params["model"] is model
        assert model[0].bias._version > version
        same(trainable(model) | {"scale": params["scale"]}, theirs)
        if not donate:
            same(given, kept)
    assert places == [(id(x), x.data_ptr()) for x in model.parameters()]
    assert all(x.grad is None for x in model.parameters())


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(("cls", "hyper"), SETTINGS)
def test_parameters_that_share_memory_get_both_updates(cls, hyper, donate):
    def overlapping():
        memory = torch.arange(6.0)
        return nn.ParameterDict({"a": memory[:4], "b": memory[2:], "c": memory[:4]})

    model, theirs, opt = overlapping(), overlapping(), gs.optimizer(cls, lr=0.1, **hyper)
    inner, state = cls(theirs.parameters(), lr=0.1, **hyper), opt.init(model)
    for _ in range(3):
        grads = random_grads(model)
        model, state = opt.step(model, grads, state, donate=donate)
        step_in_torch(inner, theirs, grads)
    same(trainable(model), trainable(theirs))


@pytest.mark.usefixtures("any_device")
def test_a_flag_on_the_device_leaves_a_module_or_moves_it(monkeypatch):
    monkeypatch.setattr(skipping, "_costs_a_wait", lambda flag: True)
    model, opt = make_model(), gs.optimizer(optim.NAdam)
    theirs, state = trainable(copy.deepcopy(model)), opt.init(model)
    inner = optim.NAdam(theirs.values())
    for skip in (False, True, False):
        grads = random_grads(model)
        _, state = opt.step(model, grads, state, skip=torch.tensor(skip))
        if not skip:
            step_in_torch(inner, theirs, grads)
    torch.testing.assert_close(trainable(model), theirs)


def test_eval_params_copies_a_module_so_that_training_can_go_on():
    cls = pytest.importorskip("schedulefree").AdamWScheduleFree
    model, opt = make_model(), gs.optimizer(cls, lr=0.1)
    theirs, state = trainable(copy.deepcopy(model)), opt.init(model)
    inner = cls(theirs.values(), lr=0.1)
    inner.train()
    for _ in range(3):
        grads = random_grads(model)
        _, state = opt.step(model, grads, state)
        step_in_torch(inner, theirs, grads)
    evaluated = opt.eval_params(model, state)
    same(trainable(model), theirs)
    inner.eval()
    same(trainable(evaluated), theirs)
    assert evaluated[2].weight is evaluated[0].weight


def test_a_distributed_module(ranks):
    def on_rank(world):
        for cls, hyper in SETTINGS[:4]:
            model, opt = make_model(), gs.optimizer(cls, lr=0.1, **hyper)
            theirs = trainable(copy.deepcopy(model))
            inner, state = cls(theirs.values(), lr=0.1, **hyper), opt.init(gs.distribute(model))
            for donate in (False, True, False):
                grads, version = random_grads(model), model[0].bias._version
                _, state = opt.step(model, gs.distribute(grads), state, donate=donate)
                step_in_torch(inner, theirs, grads)
                assert model[0].bias._version > version
            torch.testing.assert_close(gathered({k: x.detach() for k, x in trainable(model).items()}), theirs)

    ranks(2, on_rank)


def test_torchs_own_muon_is_refused_on_shards_only(ranks):
    def on_rank(world):
        whole, sharded = nn.Linear(4, 4, bias=False), gs.distribute(nn.Linear(4, 4, bias=False))
        for model in (whole, sharded):
            gs.assign_grads(model, {"weight": torch.ones(4, 4)})
        optim.Muon(whole.parameters()).step()
        optim.AdamW(sharded.parameters()).step()
        with pytest.raises(gs.UsageError, match=r"gs.optimizer\(torch.optim.Muon\)"):
            optim.Muon(sharded.parameters()).step()

    ranks(2, on_rank)
