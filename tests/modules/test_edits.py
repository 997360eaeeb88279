"""A module that changes after `gs.functional`, and a tree that moves away from its module."""

import concurrent.futures
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, parametrizations, vector_to_parameters

import gradsync as gs
from tests.autodiff.test_checkpoint import TORCH, Net
from tests.reference import assert_exact, module_grads, randn, refused

X = randn(4, 3, seed=0)


def make_model():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()


def gradient(apply, engine="auto"):
    return gs.grad(lambda p: apply(p, X).square().mean(), engine=engine)


def sgd_step(params, grads, donate=False):
    opt = gs.optimizer(torch.optim.SGD, lr=0.1)
    return opt.step(params, grads, opt.init(params), donate=donate)[0]


def train_module(model, grads):
    model.zero_grad()
    gs.assign_grads(model, grads)
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def halved(model):
    return {name: x / 2 for name, x in model.state_dict().items()}


EDITS = {
    "vector": lambda m: vector_to_parameters(parameters_to_vector(m.parameters()) / 2, m.parameters()),
    "assign": lambda m: m.load_state_dict(halved(m), assign=True),
    "head": lambda m: m.__setitem__(2, nn.Linear(4, 1).double()),
    "wider head": lambda m: m.__setitem__(2, nn.Linear(4, 2).double()),
    "weight norm": lambda m: parametrizations.weight_norm(m[0]),
    "new layer": lambda m: m.append(nn.Linear(1, 1).double()),
    "removed layer": lambda m: m.pop(2),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("is_functional", [False, True])
def test_an_edit_is_told_until_functional_is_called_again(engine, edit, is_functional):
    model = make_model()
    params, apply = gs.functional(model)
    step = gradient(apply, engine)
    params = sgd_step(params, step(params), donate=not is_functional)
    edit(model)
    with pytest.raises((gs.UsageError, gs.GradSyncWarning), match=r"`gs\.functional` again"):
        step(params)
    model(X).square().mean().backward()
    assert_exact(step(gs.functional(model)[0]), module_grads(model))


def test_a_new_layer_without_parameters_is_followed(engine):
    model = make_model()
    params, apply = gs.functional(model)
    gradient(apply, engine)(params)
    model[1] = nn.Sigmoid()
    model(X).square().mean().backward()
    assert_exact(gradient(apply, engine)(params), module_grads(model))


@pytest.mark.parametrize("how", ["cast", "copy", "other values"])
def test_gradients_from_a_tree_that_cannot_follow_the_optimizer_are_told(how):
    model = make_model()
    params, apply = gs.functional(model)
    if how == "copy":
        params = gs.broadcast(params)
        train_module(model, gradient(apply)(params))
    elif how == "cast":
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    else:
        gs.assign_params(model, halved(model))
    grads = gradient(apply)(params)
    with pytest.warns(gs.GradSyncWarning, match="does not share memory"):
        gs.assign_grads(model, grads)


def test_freezing_and_unfreezing():
    model = make_model()
    model[2].bias.requires_grad_(False)
    params, apply = gs.functional(model)
    model[0].requires_grad_(False)
    train_module(model, gradient(apply)(params))
    assert [x.grad is None for x in model.parameters()] == [True, True, False, True]
    with pytest.warns(gs.GradSyncWarning, match="'0.weight'.*keeps training"):
        sgd_step(params, gradient(apply)(params))
    model.requires_grad_(True)
    with pytest.warns(gs.GradSyncWarning, match="'2.bias' was added or unfrozen"):
        gradient(apply)(params)


def test_freezing_around_a_step_or_inside_a_loss_acts_as_in_torch():
    def adversarial(model, call):
        model[2].requires_grad_(False)
        fooled = call(X).sum()
        model[2].requires_grad_(True)
        return fooled + call(X).square().sum()

    model = make_model()
    twin, (params, apply) = copy.deepcopy(model), gs.functional(model)
    adversarial(twin, twin).backward()
    step = gs.grad(lambda p: adversarial(model, lambda x: apply(p, x)))
    for _ in range(3):
        assert_exact(step(params), module_grads(twin))

    model = make_model()
    params, apply = gs.functional(model)
    model[2].requires_grad_(False)
    grads = gradient(apply)(params)
    gs.assign_grads(model.requires_grad_(True), grads)
    assert [x.grad is None for x in model.parameters()] == [False, False, True, True]


@pytest.mark.parametrize("is_toggled", [False, True])
@pytest.mark.parametrize("update", ["optimizer", "assigned", "donated"])
def test_a_loss_that_calls_a_module_that_was_left_behind(engine, is_toggled, update):
    critic = nn.Linear(1, 1, bias=False)
    nn.init.ones_(critic.weight)
    params, apply = gs.functional(critic)
    direct = gs.grad(lambda fake: critic(fake), engine=engine)
    assert direct(torch.ones(1)) == 1
    params = sgd_step(params, {"weight": torch.full((1, 1), 30.0)}, donate=update == "donated")
    critic.requires_grad_(not is_toggled)
    assert gs.grad(lambda fake: apply(params, fake), engine=engine)(torch.ones(1)) == -2
    if update == "assigned":
        gs.assign_params(critic, params)
    if update == "optimizer":
        with pytest.warns(gs.GradSyncWarning, match="'weight' directly from a module"):
            direct(torch.ones(1))
    else:
        assert direct(torch.ones(1)) == -2


def test_a_module_that_was_left_behind_by_a_handwritten_update():
    critic = nn.Linear(1, 1)
    params, apply = gs.functional(critic)
    gs.grad(lambda p: apply(p, torch.ones(1)))({name: x - 1 for name, x in params.items()})
    with pytest.warns(gs.GradSyncWarning, match="directly from a module"):
        gs.grad(lambda fake: critic(fake))(torch.ones(1))


def test_loading_into_a_module_that_was_left_behind_is_told():
    model = make_model()
    params, apply = gs.functional(model)
    params = sgd_step(params, gradient(apply)(params))
    model.load_state_dict(params)
    params = sgd_step(params, gradient(apply)(params))
    model.load_state_dict(halved(model))
    with pytest.warns(gs.GradSyncWarning, match="has no effect"):
        gradient(apply)(params)


def test_correct_programs_get_no_warning(engine):
    """A reference model, SAM, casts and sampling, on both routes. The suite makes errors of warnings."""
    for is_functional in (False, True):
        model = make_model()
        params, apply = gs.functional(model)
        reference = params if is_functional else copy.deepcopy(params)

        def loss(p, apply=apply, reference=reference, model=model):
            with torch.no_grad():
                target = apply(reference, X.to(next(model.parameters()).device))
            y = apply({name: x.float() for name, x in p.items()}, X.float())
            return (y - target - 1).square().mean() / model[0].weight.shape[0]

        step, values = gs.value_and_grad(loss, engine=engine), []
        for _ in range(4):
            value, grads = step(params)
            _, grads = step({name: x + 0.05 * grads[name] for name, x in params.items()})
            if is_functional:
                params = sgd_step(params, grads)
            else:
                train_module(model, grads)
            gs.assign_params(model, reference)
            gs.assign_params(model, params)
            assert_exact(model(X), apply(params, X))
            values.append(value)
        assert values == sorted(set(values), reverse=True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda apply: pickle.loads(pickle.dumps(apply))])
def test_a_copy_of_apply_recomputes_with_the_given_parameters(duplicate):
    model = Net(TORCH)
    params, apply = gs.functional(model)
    gradient(apply)(params)
    twin, doubled = copy.deepcopy(model), {name: 2 * x for name, x in params.items()}
    twin.load_state_dict(doubled)
    twin(X).square().mean().backward()
    assert_exact(gradient(duplicate(apply))(doubled), module_grads(twin))


def test_a_distributed_module(ranks):
    model = make_model()

    def work(world):
        params, apply = gs.functional(gs.distribute(model))
        with refused("'0.weight'", "gs.replicate"):
            apply(params, X)
        step = gs.grad(lambda p: apply(p, gs.shard(X)).square().mean())
        for _ in range(2):
            train_module(model, step(params))
        for _ in range(2):
            params = sgd_step(params, step(params))
        gs.assign_params(model, params)
        trained = gs.replicate(dict(model.named_parameters()))
        gs.assign_params(model, {name: 2 * x.detach() for name, x in trained.items()})
        with refused("DTensor", "gs.replicate"):
            gs.assign_params(make_model(), params)
        return trained, gs.replicate(dict(model.named_parameters()))

    results = ranks(2, work)
    for _ in range(4):
        model.zero_grad()
        model(X).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    expected = dict(model.named_parameters())
    assert_exact(results, [(expected, {name: 2 * x for name, x in expected.items()})] * 2)


def test_a_module_under_fully_shard_is_an_error(ranks):
    def work(world):
        from torch.distributed.fsdp import fully_shard

        model = make_model()
        params, apply = gs.functional(model)
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        for call in (lambda: gs.functional(model), lambda: apply(params, X)):
            with refused("fully_shard", "gs.distribute"):
                call()

    ranks(2, work)


def test_two_threads_in_one_module_are_an_error():
    params, apply = gs.functional(make_model())
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with refused("Two threads"):
            apply.call(params, lambda _: pool.submit(apply, params, X).result())

        def loss(p):
            y = apply(p, X).sum()
            pool.submit(gs.grad(lambda p: apply(p, X).sum(), sync=False), params).result()
            return y

        with refused("Two threads"):
            gs.grad(loss)(params)
        assert_exact(pool.submit(apply, params, X).result(), apply(params, X))


def test_assign_grads_sees_other_memory_though_apply_does_not_run_as_in_a_compiled_step():
    model = make_model()
    params, apply = gs.functional(model)
    grads = gradient(apply)(params)
    EDITS["vector"](model)
    with pytest.warns(gs.GradSyncWarning, match="does not share memory"):
        gs.assign_grads(model, grads)


def test_clipping_a_module_that_was_left_behind_through_data_is_told(engine):
    model = make_model()
    params, apply = gs.functional(model)
    step = gradient(apply, engine)
    params = sgd_step(params, step(params))
    model[2].weight.data.clamp_(-0.01, 0.01)
    with pytest.warns(gs.GradSyncWarning, match="'2.weight' changed .* has no effect"):
        step(params)


@pytest.mark.parametrize("is_trainable", [False, True])
def test_parameters_that_are_tied_only_by_their_memory_are_told(is_trainable):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 3)).double()
    model[1].weight = nn.Parameter(model[0].weight.T, is_trainable)
    params, apply = gs.functional(model)
    train_module(model, gradient(apply)(params))
    with pytest.warns(gs.GradSyncWarning, match="'0.weight' and '1.weight' .* come untied"):
        sgd_step(params, gradient(apply)(params))


def test_parameters_side_by_side_in_one_block_are_not_tied():
    model = make_model()
    EDITS["vector"](model)
    params, apply = gs.functional(model)
    params = sgd_step(params, gradient(apply)(params))
    gs.assign_params(model, params)
    model(X).square().mean().backward()
    assert_exact(gradient(apply)(params), module_grads(model))


@pytest.mark.parametrize("is_synced", [False, True])
def test_statistics_that_are_loaded_after_the_state_has_moved_on_are_told(engine, is_synced):
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).double()
    params, state, apply = gs.functional_with_state(gs.sync_batchnorm(model) if is_synced else model)
    saved = copy.deepcopy(model.state_dict())

    def loss(params, state):
        y, state = apply(params, state, X)
        return y.sin().sum(), state

    step = gs.grad(loss, has_state=True, engine=engine)
    model.load_state_dict(halved(model))  # The first state still shares the module's memory.
    for _ in range(2):
        grads, state = step(params, state)
        gs.assign_grads(model, grads, state)
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        step(params, state)
        model(X + 1)  # Sampling in train mode is no edit.
    step(params, state)
    if not is_synced:
        model.load_state_dict(saved)
        with pytest.warns(gs.GradSyncWarning, match="'1.running_mean' changed .* new `state`"):
            step(params, state)
