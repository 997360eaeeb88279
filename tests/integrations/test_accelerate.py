"""`prepare` on two ranks, against plain autograd in one process."""

import copy
import pickle
import types
import weakref
from unittest import mock

import pytest
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_module

import gradsync as gs
from gradsync._guard.rank_store import RankStore
from gradsync._transport import transport
from gradsync.integrations.accelerate import prepare
from tests.integrations.common import (
    CLIP,
    ROWS,
    assert_trained_like,
    fresh_accelerate,
    loss_of,
    make_loader,
    make_net,
    make_optimizer,
    one_process,
    overflowing_rows,
    spying,
)
from tests.reference import assert_exact, refused


def set_up(net, rows=ROWS, *, prepare=prepare, **options):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, **options)
    return accelerator, *prepare(accelerator, net, make_optimizer(net.parameters()), make_loader(rows))


def train(accelerator, net, optimizer, loader):
    norms = []
    for rows in loader:
        with accelerator.accumulate(net):
            accelerator.backward(loss_of(net, rows))
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(net.parameters(), CLIP).item())
            optimizer.step()
            optimizer.zero_grad()
    return accelerator.unwrap_model(net, keep_torch_compile=False).state_dict(), norms


@pytest.mark.parametrize("dynamo_backend", ["no", "eager"])
def test_accumulation_and_clipping_with_one_sync_for_each_step(accelerate_ranks, dynamo_backend):
    def job(world):
        with spying("sync_grads") as syncs, spying("all_gather") as checks:
            result = train(*set_up(make_net(seed=world.rank), dynamo_backend=dynamo_backend))
        assert (syncs.call_count, checks.call_count) == (3, 0)
        return result

    expected = one_process(ROWS.split(8))
    assert max(expected[1]) > CLIP
    assert_trained_like(accelerate_ranks(2, job), expected)


def test_the_model_is_not_wrapped_and_can_be_prepared_after_its_optimizer(accelerate_ranks):
    def job(world):
        accelerator, net = Accelerator(cpu=True, gradient_accumulation_steps=2), make_net()
        optimizer, loader = accelerator.prepare(make_optimizer(net.parameters()), make_loader())
        assert prepare(accelerator, net) is net
        return train(accelerator, net, optimizer, loader)

    assert_trained_like(accelerate_ranks(2, job), one_process(ROWS.split(8)))


def test_save_state_stores_the_weights_and_load_state_resumes(accelerate_ranks, tmp_path):
    def job(world):
        first, second = set_up(make_net()), set_up(make_net(seed=5))
        train(*first)
        first[0].save_state(tmp_path)
        first[0].wait_for_everyone()
        second[0].load_state(tmp_path)
        return train(*second)[0]

    assert_trained_like(accelerate_ranks(2, job), one_process(ROWS.split(8) * 2)[0])


def test_mixed_precision_applies(accelerate_ranks):
    def job(world):
        net, dtypes = make_net().float(), set()
        net[0].register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
        weights, _ = train(*set_up(net, ROWS.float(), mixed_precision="bf16"))
        assert dtypes == {torch.bfloat16}
        return weights

    assert_trained_like(accelerate_ranks(2, job), one_process(ROWS.split(8))[0], atol=1e-3)


def test_an_overflow_on_one_rank_skips_the_step_on_both(accelerate_ranks):
    rows, good_batches = overflowing_rows()

    def job(world):
        accelerator, net = Accelerator(cpu=True, gradient_accumulation_steps=2), make_net().float()
        accelerator.scaler = torch.amp.GradScaler(
            "cpu", init_scale=64.0
        )  # Accelerate makes one on GPUs only.
        net, optimizer, loader = prepare(
            accelerator, net, make_optimizer(net.parameters()), make_loader(rows)
        )
        for batch in loader:
            with accelerator.accumulate(net):
                with torch.autocast("cpu", torch.float16):
                    loss = loss_of(net, batch)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        assert accelerator.scaler.get_scale() == 32
        return net.state_dict()

    assert_trained_like(accelerate_ranks(2, job), one_process(good_batches, clip=torch.inf)[0], atol=1e-3)


def test_buffers_are_rank_zeros_as_under_ddp(accelerate_ranks):
    def job(world):
        local = {"kwargs_handlers": [DistributedDataParallelKwargs(broadcast_buffers=False)]}
        ways = {"ours": {}, "local": local, "ddp": {"prepare": Accelerator.prepare}}
        return {name: train(*set_up(make_net(batchnorm=True), **way))[0] for name, way in ways.items()}

    first, second = accelerate_ranks(2, job)
    assert_trained_like([first["ours"], second["ours"]], first["ddp"])
    assert not torch.equal(first["local"]["1.running_mean"], second["local"]["1.running_mean"])


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_steady_step_leaves_the_store_alone_and_a_mismatch_is_still_an_error(accelerate_ranks, by_hand):
    def job(world):
        accelerator, net = Accelerator(cpu=True), make_net(batchnorm=True)
        net, optimizer = prepare(accelerator, net, make_optimizer(net.parameters()))

        def step():
            optimizer.zero_grad()
            loss = loss_of(net, gs.shard(ROWS))
            if by_hand:  # The ranks must compare gradients that the integration has not synced.
                loss.backward()
                for x in net.parameters():
                    x.grad = gs.all_mean(x.grad)
            else:
                accelerator.backward(loss)
            optimizer.step()

        for _ in range(4):
            step()
        post = mock.patch.object(RankStore, "post", autospec=True, side_effect=RankStore.post)
        read = mock.patch.object(RankStore, "read", autospec=True, side_effect=RankStore.read)
        with mock.patch.object(transport, "_SECONDS_TO_POLL", 60), post as posts, read as reads:
            step(), step()
        steady = copy.deepcopy(net.state_dict())
        if world.rank:
            net.register_buffer("cache", torch.zeros(2))
        with pytest.raises(gs.MismatchError, match=r"cache.*broadcast_buffers=False"):
            step()
        return posts.call_count + reads.call_count, steady

    (first_traffic, first), (second_traffic, second) = accelerate_ranks(2, job)
    assert first_traffic == second_traffic == 0
    assert_trained_like([second], first)


def test_a_buffer_that_was_made_in_inference_mode_is_broadcast(accelerate_ranks):
    def job(world):
        net = make_net()
        with torch.inference_mode():
            net.register_buffer("cache", torch.full((2,), world.rank))
        prepared = set_up(net)
        at_start = net.cache.tolist()
        with torch.inference_mode():
            net.cache = torch.full((3,), world.rank + 5)
        train(*prepared)
        return at_start, net.cache.tolist()

    assert accelerate_ranks(2, job) == [([0, 0], [5, 5, 5])] * 2


def test_buffers_of_different_shapes_are_an_error_that_names_the_option(accelerate_ranks):
    def job(world):
        net = make_net()
        prepared = set_up(net)
        net.register_buffer("cache", torch.zeros(2 + world.rank))
        with pytest.raises(gs.MismatchError, match=r"cache.*broadcast_buffers=False"):
            train(*prepared)

    accelerate_ranks(2, job)


def test_the_accelerator_can_be_pickled_for_a_loaders_workers(accelerate_ranks):
    def job(world):
        accelerator = Accelerator(cpu=True)
        prepare(accelerator, make_net())
        return pickle.loads(pickle.dumps(accelerator)).process_index

    assert accelerate_ranks(2, job) == [0, 1]


def test_two_models_and_a_frozen_one_with_a_graph_that_outlives_a_step(accelerate_ranks):
    def step(nets, optimizers, batches, backward):
        student, critic, teacher = nets
        outputs = [student(rows[:, :3]).expand(-1, 3) for rows in batches]
        for index, inputs in [(1, [x.detach() for x in outputs]), (0, outputs)]:
            optimizers[index].zero_grad()
            backward(sum((critic(x) - teacher(x)).square().mean() for x in inputs) / len(inputs))
            optimizers[index].step()
        return [net.state_dict() for net in nets]

    def make():
        nets = make_net(batchnorm=True), make_net(seed=1), make_net(seed=2).requires_grad_(False)
        return nets, [make_optimizer(net.parameters()) for net in nets[:2]]

    def job(world):
        accelerator, (nets, optimizers) = Accelerator(cpu=True), make()
        nets = [prepare(accelerator, net) for net in nets]
        with spying("sync_grads") as syncs:
            weights = step(nets, optimizers, [ROWS.chunk(2)[world.rank]], accelerator.backward)
        assert syncs.call_count == 4
        return [
            {name: x for name, x in state.items() if name.endswith(("weight", "bias"))} for state in weights
        ]

    nets, optimizers = make()
    step(nets, optimizers, ROWS.chunk(2), torch.Tensor.backward)
    assert_trained_like(
        accelerate_ranks(2, job), [{name: x.detach() for name, x in net.named_parameters()} for net in nets]
    )


def plain_backward(accelerator, net, optimizer, rows):
    loss_of(net, rows).backward()


def plain_backward_with_equal_norms(accelerator, net, optimizer, rows):
    net[0].bias[accelerator.process_index].backward()


def only_under_no_sync(accelerator, net, optimizer, rows):
    with accelerator.no_sync(net):
        accelerator.backward(loss_of(net, rows))


def plain_backward_into_synced_tensors(accelerator, net, optimizer, rows):
    accelerator.backward(loss_of(net, rows))
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    loss_of(net, rows).backward()


def a_parameter_outside_the_model(accelerator, net, optimizer, rows):
    scale = nn.Parameter(torch.ones((), dtype=rows.dtype))
    optimizer.add_param_group({"params": [scale]})
    accelerator.backward(scale * loss_of(net, rows))


@pytest.mark.parametrize(
    "mistake",
    [
        plain_backward,
        plain_backward_with_equal_norms,
        only_under_no_sync,
        plain_backward_into_synced_tensors,
        a_parameter_outside_the_model,
    ],
)
def test_an_unsynced_step_is_an_error_even_with_an_unprepared_optimizer(accelerate_ranks, mistake):
    def job(world):
        accelerator = Accelerator(cpu=True)
        net = prepare(accelerator, make_net())
        optimizer = make_optimizer(net.parameters())
        mistake(accelerator, net, optimizer, ROWS.chunk(2)[world.rank])
        with pytest.raises(gs.ReplicaError, match=r"SGD stepped .* not synced.*accelerator\.backward"):
            optimizer.step()

    accelerate_ranks(2, job)


def test_a_plain_backward_after_the_sync_is_an_error_at_the_next_one(accelerate_ranks):
    def job(world):
        accelerator, rows = Accelerator(cpu=True), ROWS.chunk(2)[world.rank]
        net = prepare(accelerator, make_net())
        accelerator.backward(loss_of(net, rows))
        loss_of(net, rows).backward()
        make_optimizer(net.parameters()).step()
        with pytest.raises(gs.ReplicaError):
            accelerator.backward(loss_of(net, rows))

    accelerate_ranks(2, job)


def test_a_copy_and_a_freed_model_are_each_ranks_own(accelerate_ranks):
    def job(world):
        accelerator = Accelerator(cpu=True)
        net = prepare(accelerator, make_net())
        twin = copy.deepcopy(net)
        loss_of(twin, ROWS.chunk(2)[world.rank]).backward()
        make_optimizer(twin.parameters()).step()
        accelerator.free_memory()
        loss_of(net, ROWS.chunk(2)[world.rank]).backward()
        make_optimizer(net.parameters()).step()
        return net.state_dict(), twin.state_dict()

    for result, rows in zip(accelerate_ranks(2, job), ROWS.chunk(2), strict=True):
        assert_exact(result, (one_process([rows], clip=torch.inf)[0],) * 2)


@pytest.mark.parametrize("by_another_accelerator", [False, True])
def test_training_goes_on_after_free_memory_as_under_ddp(accelerate_ranks, by_another_accelerator):
    def job(world):
        accelerator, net, optimizer, loader = set_up(make_net())
        freed = (
            Accelerator(cpu=True, gradient_accumulation_steps=2) if by_another_accelerator else accelerator
        )
        prepare(freed, net)
        train(accelerator, net, optimizer, loader)
        freed.free_memory()
        with spying("sync_grads") as syncs:
            weights, _ = train(accelerator, net, optimizer, loader)
        assert syncs.call_count == 3
        return weights

    assert_trained_like(accelerate_ranks(2, job), one_process(ROWS.split(8) * 2)[0])


def test_a_freed_model_that_only_one_rank_still_holds_is_not_synced(accelerate_ranks):
    def job(world):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        old = prepare(accelerator, make_net(seed=5))
        accelerator.backward(loss_of(old, ROWS))
        accelerator.free_memory()
        if world.is_main:
            reference = weakref.ref(old)
            del old
            assert reference() is None
        net = make_net()
        return train(accelerator, *prepare(accelerator, net, make_optimizer(net.parameters()), make_loader()))

    assert_trained_like(accelerate_ranks(2, job), one_process(ROWS.split(8)))


@fresh_accelerate()
def test_a_world_of_one():
    assert_exact(train(*set_up(make_net())), one_process(ROWS.split(4)))


def test_what_needs_ddp_or_a_split_model_is_refused(accelerate_ranks):
    def job(world):
        accelerator = Accelerator(cpu=True)
        with refused("already wrapped"):
            prepare(accelerator, nn.parallel.DistributedDataParallel(make_net()))
        with refused("DTensor", "gs.distribute"):
            prepare(accelerator, distribute_module(make_net(), init_device_mesh("cpu", (2,))))
        net = make_net()
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["0.bias"])
        with refused("ignore", "gs.sync_grads"):
            prepare(accelerator, net)
        with refused("gs.lockstep"):
            accelerator.join_uneven_inputs([net])

    accelerate_ranks(2, job)


def test_ranks_that_accelerate_does_not_know_of_are_refused(accelerate_ranks):
    def job(world):
        with mock.patch.object(Accelerator, "num_processes", 1), refused("2 ranks", "cpu=True"):
            prepare(Accelerator(cpu=True), make_net())

    accelerate_ranks(2, job)


@pytest.mark.parametrize(
    ("attribute", "value", "word"),
    [
        *[("distributed_type", DistributedType(kind), kind) for kind in ["DEEPSPEED", "FSDP", "MEGATRON_LM"]],
        (
            "parallelism_config",
            types.SimpleNamespace(total_size=4, dp_replicate_size=2),
            "parallelism_config",
        ),
    ],
)
def test_other_kinds_of_parallelism_are_refused(attribute, value, word):
    with fresh_accelerate():
        accelerator = Accelerator(cpu=True)
        with mock.patch.object(Accelerator, attribute, value), refused(word, "plain DDP only"):
            prepare(accelerator, make_net())


def test_a_forgotten_accelerator_is_refused():
    net = make_net()
    with refused("Sequential", "prepare(accelerator, model)"):
        prepare(net, make_optimizer(net.parameters()))
