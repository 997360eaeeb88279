"""Synced BatchNorm on real ranks equals torch's own in one process, buffers included."""

import copy
import functools
import pickle
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import gradsync as gs
from tests.reference import assert_exact, assert_same_bits, counting, module_grads, plain_grad, randn, refused

SHARDS = [(5, 3), (4, 1, 3), (0, 6, 2)]


class WithActivation(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).sin()


class Functional(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, 2 * self.weight, self.bias, self.training)


class ByHand(nn.BatchNorm1d):
    def forward(self, x):
        return x - x.mean(0)


def network(norm=nn.BatchNorm1d, **options):
    torch.manual_seed(0)
    layers = nn.Linear(3, 4), norm(4, **options), nn.Tanh(), nn.Linear(4, 4), norm(4, **options), nn.Tanh()
    model = nn.Sequential(*layers, nn.Linear(4, 1)).double()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def rows_of(x, shards, rank):
    return x.split(shards)[rank]


def plain_step(model, x):
    """The loss, the gradient and the buffers after a step of one process."""
    model.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    return loss.detach(), module_grads(model), dict(model.named_buffers())


def synced_steps(model, batches, wrap=lambda fn, *args: fn(*args), **options):
    """The same for the last of `batches`, through a transform."""
    params, state, apply = gs.functional_with_state(gs.sync_batchnorm(model))

    def loss(params, state, x):
        y, state = wrap(apply, params, state, x)
        return gs.Mean(y.square().sum(), len(x)), state

    step = gs.value_and_grad(loss, has_state=True, **options)
    for x in batches:
        (value, state), grads = step(params, state, x)
    return value, grads, state


def check_against_one_process(ranks, make, shards, **options):
    batches = randn(3, 8, 3, seed=1)

    def work(world):
        return synced_steps(make(), [rows_of(x, shards, world.rank) for x in batches], **options)

    model, results = make(), ranks(len(shards), work)
    assert_same_bits(results)
    assert_exact(results[0], [plain_step(model, x) for x in batches][-1])


@pytest.mark.parametrize("shards", SHARDS)
def test_a_step_equals_one_process(ranks, engine, shards):
    check_against_one_process(ranks, network, shards, engine=engine)


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(network, momentum=None),
        functools.partial(network, momentum=1.0, eps=0.1),
        functools.partial(network, affine=False),
        functools.partial(network, track_running_stats=False),
        functools.partial(network, nn.SyncBatchNorm),
        functools.partial(network, WithActivation),
        functools.partial(network, Functional),
        lambda: network().eval(),
        lambda: network(WithActivation).eval(),
        lambda: network(track_running_stats=False).eval(),
    ],
)
def test_options_modes_and_subclasses_follow_torch(ranks, make):
    check_against_one_process(ranks, make, (4, 1, 3))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_world_of_one_equals_torch(engine, momentum):
    model, batches = network(momentum=momentum), randn(2, 8, 3)
    result = synced_steps(network(momentum=momentum), batches, engine=engine)
    assert_exact(result, [plain_step(model, x) for x in batches][-1])


@pytest.mark.parametrize("shards", SHARDS)
def test_plain_backward_over_images_and_volumes(ranks, shards):
    def run(x, convert=lambda model: model):
        torch.manual_seed(0)
        layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Tanh(), nn.Unflatten(1, (3, 1)), nn.BatchNorm3d(3)
        model = convert(nn.Sequential(*layers, nn.Flatten(2), nn.BatchNorm1d(3)).double())
        y = model(x.contiguous(memory_format=torch.channels_last))
        y.exp().sum().backward()
        return y.detach(), module_grads(model), dict(model.named_buffers())

    def work(world):
        y, grads, buffers = run(rows_of(x, shards, world.rank), gs.sync_batchnorm)
        return gs.all_gather(y), gs.all_sum(grads), buffers

    x = randn(8, 2, 3, 4)
    results = ranks(len(shards), work)
    assert_same_bits(results)
    assert_exact(results[0], run(x))


def plain_penalty(model, x):
    """The sum over the rows of the squared slope of the summed output."""
    x = x.clone().requires_grad_()
    [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.square().sum()


@pytest.mark.parametrize("shards", SHARDS)
def test_a_gradient_penalty_equals_one_process(ranks, engine, shards):
    x, model = randn(8, 3), network()

    def work(world):
        params, state, apply = gs.functional_with_state(gs.sync_batchnorm(network()))

        def loss(params, state, x):
            slope, state = gs.penalties.input_grad(lambda x: apply(params, state, x), x, has_aux=True)
            return gs.Mean(slope.square().sum(), len(x)), state

        step = gs.value_and_grad(loss, has_state=True, engine=engine)
        return step(params, state, rows_of(x, shards, world.rank))

    penalty = plain_penalty(model, x) / len(x)
    penalty.backward()
    results = ranks(len(shards), work)
    assert_same_bits(results)
    assert_exact(results[0], ((penalty.detach(), dict(model.named_buffers())), module_grads(model)))


@pytest.mark.parametrize("shards", SHARDS)
def test_a_gradient_penalty_under_plain_backward(ranks, shards):
    x, model = randn(8, 3), network()

    def work(world):
        model = gs.sync_batchnorm(network())
        plain_penalty(model, rows_of(x, shards, world.rank)).backward()
        return gs.all_sum(module_grads(model))

    plain_penalty(model, x).backward()
    assert_exact(ranks(len(shards), work)[0], module_grads(model))


@pytest.mark.parametrize(
    ("dtype", "mean", "tolerance"), [(torch.float32, 1e4, 3e-3), (torch.bfloat16, 100, 3e-2)]
)
def test_a_mean_that_is_large_beside_the_spread(ranks, dtype, mean, tolerance):
    x, seed = (randn(64, 3, 5) + mean).to(dtype), randn(64, 3, 5).to(dtype)

    def run(layer, x, seed):
        x = x.clone().requires_grad_()
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            y = layer(x)
        y.backward(seed)
        assert y.dtype == x.dtype
        return y.detach().double(), x.grad.double(), layer.running_var.double()

    def work(world):
        layer = gs.sync_batchnorm(nn.BatchNorm1d(3, momentum=1.0))
        y, grad, variance = run(layer, *(rows_of(v, (40, 1, 23), world.rank) for v in (x, seed)))
        return *gs.all_gather((y, grad)), variance

    expected = run(nn.BatchNorm1d(3, momentum=1.0).double(), x.double(), seed.double())
    result = ranks(3, work)[0]
    torch.testing.assert_close(result, expected, rtol=0, atol=tolerance)
    torch.testing.assert_close(result[2], expected[2], rtol=3e-4, atol=0)


def test_half_precision_layers_and_a_penalty_under_autocast(ranks):
    x = randn(32, 3)

    def work(world):
        half, mixed = (gs.sync_batchnorm(network().to(dtype)) for dtype in (torch.bfloat16, torch.float32))
        half(gs.shard(x).bfloat16()).sum().backward()
        with torch.autocast("cpu"):
            penalty = plain_penalty(mixed, gs.shard(x).float())
        penalty.backward()
        return half[1].running_var, gs.all_sum(mixed[6].weight.grad)

    (variance, grad), model = ranks(2, work)[0], network()
    plain_penalty(model, x).backward()
    torch.testing.assert_close(variance, model[1].running_var.bfloat16(), rtol=0.02, atol=0)
    assert (grad - model[6].weight.grad).norm() < 0.1 * grad.norm()


def test_no_rows_at_all_leave_the_statistics_alone_and_one_row_is_refused(ranks):
    def work(world):
        layer = gs.sync_batchnorm(nn.Sequential(nn.BatchNorm1d(3)))
        layer(torch.ones(0, 3)).sum().backward()
        before = copy.deepcopy(layer[0])
        with refused("'0'", "one value for each channel"):
            layer(torch.ones(world.rank, 3))
        return before.running_mean.tolist(), before.running_var.tolist(), layer[0].weight.grad.tolist()

    assert ranks(2, work) == [([0] * 3, [1] * 3, [0] * 3)] * 2


def test_one_row_on_a_gpu_is_refused_in_the_next_call(ranks):
    def work(world):
        layer = gs.sync_batchnorm(nn.Sequential(nn.BatchNorm1d(3)))
        with mock.patch("gradsync._guard.channel.is_free_to_read", return_value=False):
            layer(torch.ones(1, 3))  # One row on each rank is enough.
            layer(torch.ones(world.rank, 3))
            with refused("'0'", "one value for each channel"):
                layer(torch.ones(2, 3))

    ranks(2, work)


def test_one_collective_for_each_layer_in_each_direction_and_none_in_eval_mode(ranks):
    def work(world):
        model, x = gs.sync_batchnorm(network()), randn(4, 3)
        with counting() as forward:
            y = model(x)
        with counting() as backward:
            y.sum().backward()
        with counting() as evaluating:
            model.eval()(x).sum().backward()
        return [ops["allreduce_"] for ops in (forward, backward, evaluating)]

    assert ranks(2, work) == [[2, 2, 0]] * 2


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("rows", [0, 1, 4])
def test_a_step_on_meta_reads_nothing_on_the_host(engine, momentum, rows):
    dist.init_process_group("fake", rank=1, world_size=8, store=FakeStore())
    try:
        with counting() as ops:
            synced_steps(network(momentum=momentum).to("meta"), [randn(rows, 3).to("meta")], engine=engine)
    finally:
        dist.destroy_process_group()
    assert ops["allreduce_"] >= 5
    assert ops["_local_scalar_dense"] == 0


def test_ranks_that_run_different_layers_are_told(ranks):
    def work(world):
        model = gs.sync_batchnorm(network())
        with pytest.raises(gs.MismatchError, match=r"the statistics of '[14]'"):
            model[(1, 4)[world.rank]](randn(2, 4))

    ranks(2, work)


def test_a_group_limits_the_rows_and_survives_a_copy_but_not_a_pickle(ranks):
    x = randn(6, 4)

    def work(world):
        group = [dist.new_group([0, 1]), dist.new_group([2])][world.rank // 2]
        layer, mine = gs.sync_batchnorm(nn.BatchNorm1d(4).double(), group=group), gs.shard(x)
        theirs = gs.sync_batchnorm(nn.SyncBatchNorm(4, process_group=group).double())
        loaded = pickle.loads(pickle.dumps(layer))
        with refused("pickled", "group="):
            loaded(mine)
        layers = layer, theirs, copy.deepcopy(layer), gs.sync_batchnorm(loaded, group=group)
        return torch.stack([layer(mine).detach() for layer in layers])

    expected = torch.cat([F.batch_norm(part, None, None, training=True) for part in x.split(4)])
    assert_exact(torch.cat(ranks(3, work), 1), expected.expand(4, 6, 4))


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.SyncBatchNorm, WithActivation])
def test_the_module_keeps_its_parameters_and_keys_and_its_copies_stay_synced(ranks, norm):
    model, plain, x = network(norm), network(norm), randn(6, 3)
    parameters = list(map(id, model.parameters()))
    assert gs.sync_batchnorm(gs.sync_batchnorm(model)) is model
    assert list(map(id, model.parameters())) == parameters
    assert list(model.state_dict()) == list(plain.state_dict())
    assert isinstance(model[1], norm)
    model.load_state_dict(plain.state_dict())

    def work(world, sent, pickled):
        models = sent, copy.deepcopy(sent), pickle.loads(pickled)
        return torch.stack([model(gs.shard(x)).detach() for model in models])

    results = ranks(2, work, model, pickle.dumps(model))
    assert_exact(torch.cat(results, 1), plain(x).expand(3, 6, 1))


def test_what_would_stay_unsynced_is_refused():
    class Fused(nn.SyncBatchNorm):
        def forward(self, x):
            return super().forward(x).relu()

    wrapped = nn.BatchNorm1d(3)
    wrapped.forward = functools.partial(wrapped.forward)
    for layer, word in [(nn.LazyBatchNorm1d(), "lazy"), (Fused(3), "Derive it"), (wrapped, "replaced")]:
        model = nn.Sequential(nn.BatchNorm1d(3), layer)
        with refused("'1'", word):
            gs.sync_batchnorm(model)
        assert type(model[0]) is nn.BatchNorm1d
    with refused("'0'", "ByHand", "F.batch_norm"):
        gs.sync_batchnorm(nn.Sequential(ByHand(3)))(torch.ones(2, 3))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_bad_arguments_are_refused():
    with refused("TorchScript"):
        gs.sync_batchnorm(torch.jit.script(nn.Sequential(nn.BatchNorm1d(3))))
    with refused("nn.Module", "dict"):
        gs.sync_batchnorm({})
    with refused("group is [0, 1]"):
        gs.sync_batchnorm(nn.BatchNorm1d(3), group=[0, 1])
    with refused("3 channels", "[2, 1]"):
        gs.sync_batchnorm(nn.BatchNorm1d(3, momentum=None, affine=False))(torch.ones(2, 1))
    with pytest.raises(ValueError, match="expected 4D input"):
        gs.sync_batchnorm(nn.BatchNorm2d(3))(torch.ones(2, 3))


@pytest.mark.parametrize("shards", SHARDS[1:])
def test_a_checkpointed_step_equals_one_process(ranks, engine, shards):
    check_against_one_process(ranks, network, shards, engine=engine, wrap=gs.checkpoint)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_equals_one_process(ranks):
    x, tangent = randn(2, 8, 3)

    def work(world):
        model = gs.sync_batchnorm(network(track_running_stats=False))
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", ".*torch.jit.script"
            )  # torch scripts its forward-mode formulas.
            _, slope = torch.func.jvp(model, *((rows_of(v, (4, 1, 3), world.rank),) for v in (x, tangent)))
        return slope.detach()

    _, expected = torch.func.jvp(network(track_running_stats=False), (x,), (tangent,))
    assert_exact(torch.cat(ranks(3, work)), expected)


def test_micro_batches_normalise_each_piece_over_the_ranks(ranks, engine):
    pieces, model = randn(2, 8, 3), network()

    def work(world):
        mine = gs.Microbatches([rows_of(x, (4, 1, 3), world.rank) for x in pieces])
        return synced_steps(network(), [mine], engine=engine)

    loss = sum(model(x).square().mean() for x in pieces) / 2
    loss.backward()
    assert_exact(ranks(3, work)[0], (loss.detach(), module_grads(model), dict(model.named_buffers())))


CHECKPOINTS = {"gradsync": gs.checkpoint, "torch": functools.partial(checkpoint, use_reentrant=False)}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("shards", [(8,), (4, 1, 3)])
def test_a_checkpoint_under_plain_backward_moves_the_buffers_once(ranks, kind, shards):
    x = randn(8, 3)

    def work(world):
        model = gs.sync_batchnorm(network())
        (CHECKPOINTS[kind](model, rows_of(x, shards, world.rank)).square().sum() / 8).backward()
        return gs.all_sum(module_grads(model)), dict(model.named_buffers())

    assert_exact(ranks(len(shards), work)[0], plain_step(network(), x)[1:])


@pytest.mark.parametrize(
    ("kind", "engine"), [("gradsync", "func"), ("gradsync", "autograd"), ("torch", "autograd")]
)
def test_a_checkpoint_that_closes_over_a_layer_and_its_input(ranks, kind, engine):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = (
                    CHECKPOINTS[kind](lambda layer=layer, x=x: layer(x))
                    if dist.is_initialized()
                    else layer(x)
                )
            return x

    check_against_one_process(ranks, lambda: Checkpointed(*network()), (4, 1, 3), engine=engine)


def test_raw_input_frozen_layers_and_an_activation_in_place(ranks, engine):
    def make():
        frozen = nn.BatchNorm1d(3).requires_grad_(False)
        return nn.Sequential(frozen, nn.ReLU(True), nn.BatchNorm1d(3), nn.ReLU(True), network()).double()

    check_against_one_process(ranks, make, (0, 6, 2), engine=engine)


def test_a_layer_that_a_loss_does_not_reach_stays_cut_and_one_that_a_single_rank_uses_does_not(ranks, engine):
    x, shards, w = randn(8, 3), (4, 1, 3), {"dead": torch.zeros(3).double(), "live": randn(3)}

    def losses(norm, w, x, is_used):
        norm(x * w["dead"].sqrt())  # Its slope is infinite, so a gradient of zeros would become NaN.
        y = norm((x * w["live"]).sin())
        return y[:4].exp().sum() if is_used else None

    def work(world):
        norm = gs.sync_batchnorm(nn.BatchNorm1d(3, affine=False, track_running_stats=False))
        step = gs.grad(functools.partial(losses, norm), engine=engine)
        return step(w, rows_of(x, shards, world.rank), world.rank == 0)

    norm = nn.BatchNorm1d(3, affine=False, track_running_stats=False)
    assert_exact(ranks(3, work)[1], plain_grad(lambda w: losses(norm, w, x, True) / 3, w))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_hessian_vector_product_by_forward_mode(ranks):
    x, model = randn(8, 3), network(track_running_stats=False)
    params = {name: p.detach() for name, p in model.named_parameters()}
    vector = {name: torch.randn_like(p) for name, p in params.items()}

    def product(model, x):
        def loss(params):
            return torch.func.functional_call(model, params, x).square().sum()

        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", ".*torch.jit.script"
            )  # torch scripts its forward-mode formulas.
            return torch.func.jvp(torch.func.grad(loss), (params,), (vector,))[1]

    def work(world):
        return gs.all_sum(product(gs.sync_batchnorm(model), rows_of(x, (4, 1, 3), world.rank)))

    torch.testing.assert_close(ranks(3, work)[0], product(model, x), rtol=1e-9, atol=1e-9)


def test_verify_overlap_and_a_pass_that_only_gathers_statistics(ranks):
    x, model = randn(7, 3), network()

    def work(world):
        params, state, apply = gs.functional_with_state(gs.sync_batchnorm(model))

        def loss(params, state, x):
            y, state = apply(params, state, x)
            return gs.Mean(y.square().sum(), len(x)), state

        assert gs.verify(gs.grad(loss, has_state=True, overlap=True), params, state, x).ok
        with torch.inference_mode():
            model(gs.shard(x))
        return dict(model.named_buffers())

    assert_exact(ranks(2, work)[0], plain_step(model, x)[2])


def test_unequal_numbers_of_pieces_are_refused(ranks):
    def work(world):
        x = randn(4, 3)
        with pytest.raises(gs.MismatchError, match=r"Microbatches.*pieces"):
            synced_steps(network(), [gs.Microbatches([x] * (1 + world.rank))])

    ranks(2, work)


def test_a_module_under_torch_compile_stays_synced(ranks):
    x = randn(8, 3)

    def work(world):
        model = gs.sync_batchnorm(network())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch.compile warns of its own internals.
            y = torch.compile(model, backend="aot_eager")(rows_of(x, (5, 3), world.rank))
        (y.square().sum() / 8).backward()
        return gs.all_sum(module_grads(model)), dict(model.named_buffers())

    assert_exact(ranks(2, work)[0], plain_step(network(), x)[1:])


@pytest.mark.parametrize(("size", "verdict"), [(1, "Overlap: during"), (2, "Overlap: none, since the loss")])
def test_explain_sees_the_layers_collectives(ranks, size, verdict):
    def work(world):
        model = gs.sync_batchnorm(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).double())
        params, state, apply = gs.functional_with_state(model)
        step = gs.grad(lambda p, x: apply(p, state, x)[0].sin().mean(), overlap=True)
        return str(step.explain(params, randn(5, 3)))

    assert all(verdict in text for text in ranks(size, work))
