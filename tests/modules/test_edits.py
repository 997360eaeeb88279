"""A module that changes after `gs.functional`, and a tree that moves away from its module."""

import concurrent.futures
import copy
import pickle
import weakref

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
@pytest.mark.parametrize("donate", [False, True])
def test_an_edit_is_an_error_until_functional_is_called_again(engine, edit, donate):
    model = make_model()
    params, apply = gs.functional(model)
    step = gradient(apply, engine)
    params = sgd_step(params, step(params), donate)
    if not donate:
        gs.assign_params(model, params)
    edit(model)
    with refused("`gs.functional` again"):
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


@pytest.mark.parametrize("how", ["new memory", "copy", "other values"])
def test_gradients_from_a_tree_that_cannot_follow_the_optimizer_are_an_error(how):
    model = make_model()
    params, apply = gs.functional(model)
    if how == "copy":
        params = gs.broadcast(params)
    elif how == "new memory":
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    else:
        gs.assign_params(model, halved(model))
    train_module(model, gradient(apply)(params))
    with refused("the loss would never fall", "pass the module"):
        train_module(model, gradient(apply)(params))


def test_freezing_and_unfreezing_are_errors():
    model = make_model()
    model[2].bias.requires_grad_(False)
    params, apply = gs.functional(model)
    model[0].requires_grad_(False)
    with refused("'0.weight'", "was frozen", "pass the module"):
        gradient(apply)(params)
    gs.grad(lambda x: apply(params, x).sum())(X)  # A frozen critic is not differentiated.
    model.requires_grad_(True)
    with refused("'2.bias' was added or unfrozen"):
        gradient(apply)(params)

    def adversarial(p):
        honest = apply(p, X).sum()
        model[2].requires_grad_(False)
        return honest + apply(p, X).sum()

    with refused("'2.weight'", "was frozen"):
        gs.grad(adversarial)(gs.functional(model)[0])
    with refused("are frozen"):
        gs.assign_grads(model.requires_grad_(False), params)


READS = {
    "forward": lambda model: model.eval()(X),
    "state_dict": lambda model: model.state_dict(),
    "deepcopy": copy.deepcopy,
    "pickle": pickle.dumps,
    "functional": gs.functional,
    "data": lambda model: model[2].weight.data.clamp_(-0.01, 0.01),
    "cast": lambda model: model.float(),
    "vector": lambda model: parameters_to_vector(model.parameters()),
    "loss": lambda model: gs.grad(lambda x: model(x).sum())(X),
    "passed": lambda model: gs.grad(lambda model: model(X).sum())(model),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("start", ["shared", "copy", "donated copy"])
def test_a_module_that_was_left_behind_cannot_be_read_until_it_is_filled(read, start):
    model = make_model()
    (first, apply), own = gs.functional(model), list(model.parameters())
    params, before = first if start == "shared" else copy.deepcopy(first), model(X)
    for _ in range(2):
        params = sgd_step(params, gradient(apply)(params), donate=start == "donated copy")
        with refused("gs.assign_params"):
            read(model)
        assert_exact(apply(first, X), before)
        gs.assign_params(model, params)
        assert_exact(model(X), apply(params, X))
        if start == "donated copy":  # The module now shares the memory that is written in place.
            break
    assert all(type(x) is nn.Parameter and x is y for x, y in zip(model.parameters(), own, strict=True))
    read(model)


def test_a_module_that_was_left_behind_frees_its_memory_and_keeps_its_description():
    model = make_model()
    params, apply = gs.functional(model)
    memory = weakref.ref(model[0].weight.untyped_storage())
    params = sgd_step(params, gradient(apply)(params))
    assert memory() is None
    weight = model.train().eval()[0].weight
    assert (weight.shape, weight.dtype, weight.device.type, weight.numel()) == ((4, 3), X.dtype, "cpu", 12)
    assert "gs.assign_params" in repr(weight)
    assert "Linear" in repr(model)
    for duplicate in (copy.deepcopy(apply), pickle.loads(pickle.dumps(apply))):
        assert_exact(gradient(duplicate)(params), gradient(apply)(params))
        with refused("gs.assign_params"):
            duplicate._module(X)


def test_a_parameter_that_did_not_move_stays_and_a_donated_step_updates_the_module():
    model = make_model()
    params, apply = gs.functional(model)
    params = sgd_step(params, gradient(apply)(params), donate=True)
    assert_exact(model(X), apply(params, X))
    sgd_step(params, gradient(apply)(params) | {"0.weight": None, "0.bias": None})
    assert_exact(model[0](X), X @ params["0.weight"].T + params["0.bias"])
    with refused("'2.weight'"):
        model(X)


def test_loading_fills_a_module_that_was_left_behind():
    model = make_model()
    params, apply = gs.functional(model)
    params = sgd_step(params, gradient(apply)(params))
    model.load_state_dict(params)
    assert_exact(model(X), apply(params, X))
    params = sgd_step(params, gradient(apply)(params))
    model.load_state_dict({name: x / 2 for name, x in params.items()})
    with refused("changed after gs.functional"):
        gradient(apply)(params)


def test_correct_programs_get_no_error(engine):
    """A reference model, SAM, casts and sampling, on both routes."""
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
    with refused("changed after gs.functional"):
        gs.assign_grads(model, grads)


@pytest.mark.parametrize("is_trainable", [False, True])
def test_parameters_that_are_tied_only_by_their_memory_are_an_error(is_trainable):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 3)).double()
    model[1].weight = nn.Parameter(model[0].weight.T, is_trainable)
    params, apply = gs.functional(model)
    train_module(model, gradient(apply)(params))
    with refused("'0.weight' and '1.weight'", "come untied"):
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
def test_buffers_are_left_behind_once_their_state_has_changed(engine, is_synced):
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).double()
    model.register_buffer("constant", torch.ones(2))
    params, state, apply = gs.functional_with_state(gs.sync_batchnorm(model) if is_synced else model)
    saved = copy.deepcopy(model.state_dict())

    def loss(params, state):
        y, state = apply(params, state, X)
        return y.sin().sum(), state

    step = gs.grad(loss, has_state=True, engine=engine)
    step.explain(params, state)
    model.eval()
    step(params, state)
    assert_exact(model.train().state_dict(), saved)
    for _ in range(2):
        grads, state = step(params, state)
        for name in ("running_mean", "running_var", "num_batches_tracked"):
            with refused(name, "gs.assign_params(model, params, state)"):
                getattr(model[1], name).clone()
        assert model.constant.sum() == 2
        gs.assign_grads(model, grads, state)
        assert_exact(dict(model.named_buffers()), state)


@pytest.mark.parametrize("is_one_call", [True, False])
def test_two_trees_that_share_a_layer_cannot_both_step_it(is_one_call):
    trunk = nn.Linear(3, 3).double()
    models = [nn.Sequential(trunk, nn.Linear(3, 1).double()) for _ in range(2)]
    trees = [gs.functional(model)[0] for model in models]
    ones = [{name: torch.ones_like(x) for name, x in tree.items()} for tree in trees]
    if not is_one_call:
        sgd_step(sgd_step(trees[0], ones[0]), ones[0])
    with refused("'0.weight'", "untied", "ModuleDict"):
        sgd_step(trees, ones) if is_one_call else sgd_step(trees[1], ones[1])


def test_a_tree_keeps_its_values_while_its_module_is_trained_in_place():
    model = make_model()
    start, apply = gs.functional(model)
    reference, kept = copy.deepcopy(model), copy.deepcopy(start)
    before, opt = reference(X).detach(), torch.optim.SGD(reference.parameters(), lr=0.1)
    step = gs.grad(lambda m: m(X).square().mean() + (m(X) - apply(start, X)).square().mean())
    for _ in range(3):
        sgd_step(model, step(model))
        opt.zero_grad()
        (reference(X).square().mean() + (reference(X) - before).square().mean()).backward()
        opt.step()
    assert_exact(dict(model.state_dict()), dict(reference.state_dict()))
    assert_exact(start, kept)
    with refused("changed after gs.functional"):
        gradient(apply)(start)


def test_a_tree_follows_its_module_if_the_gradient_came_from_the_tree():
    model = make_model()
    params, apply = gs.functional(model)
    first = params["2.bias"].clone()
    for _ in range(2):
        sgd_step(model, gradient(apply)(params))
    assert params["2.bias"] == model[2].bias != first


def test_a_target_network_keeps_what_it_was_assigned():
    model = make_model()
    target, (params, apply) = copy.deepcopy(model), gs.functional(model)
    kept = copy.deepcopy(params)
    gs.assign_params(target, params)
    sgd_step(params, gradient(apply)(params), donate=True)
    assert_exact(dict(target.state_dict()), kept)


def test_a_module_that_was_filled_in_inference_mode_can_train():
    model = nn.BatchNorm1d(3).double()
    params, state, _ = gs.functional_with_state(model)
    params = sgd_step(params, params)
    with torch.inference_mode():
        gs.assign_params(model, params, state)
    model(X).sum().backward()
    assert_exact(model.bias.grad, torch.full_like(model.bias, len(X)))
