"""The GPU path: on meta tensors, where any host read or stray CPU tensor raises, and on CUDA."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gradsync as gs
from gradsync._tree import scalars
from tests.reference import assert_exact, assert_same_bits, counting, randn, refused

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def busy_step(device, engine, transform=gs.value_and_grad, rank=0, **options):
    """A step with every feature that could be tempted to read a tensor."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh()).double().to(device)
    params, state, apply = gs.functional_with_state(model)
    x, scale = randn(8, 3, seed=rank).to(device), gs.LossScale().update(torch.tensor(True).to(device))
    weights, mask = {"counted": torch.tensor(0.5).to(device), "metric": 0}, (torch.arange(4) > 1).to(device)

    def fn(p, state, x):
        y, state = apply(p, state, x)
        y, keep = gs.tag(y, "y") * y, x[:, 0] > 0
        penalty, state = gs.penalties.r1(lambda x: apply(p, state, x), x, has_aux=True)
        losses = {"plain": y.mean() + penalty, "counted": gs.Mean.of(y.sin().mean(), keep.sum()), "metric": 3}
        return {**losses, "stopped": y.cos().mean(), "sized": gs.Mean(y.sum(), len(x)), "absent": None}, state

    masks = {"sized": {**gs.mask(params, without="0.*"), "1.bias": mask}}
    options |= {"weights": weights, "masks": masks, "stop": {"stopped": "y"}, "loss_scale": scale}
    step = transform(fn, has_state=True, engine=engine, **options)
    return lambda: step(params, state, gs.Microbatches.split(x, 2))


@pytest.mark.usefixtures("fake_world")
@pytest.mark.parametrize("transform", [gs.value_and_grad, gs.value_and_jacobian])
@pytest.mark.parametrize("wire_dtype", [None, torch.bfloat16])
def test_a_step_on_meta_reads_nothing_on_the_host(engine, transform, wire_dtype):
    step = busy_step("meta", engine, transform, wire_dtype=wire_dtype)
    with counting() as ops:
        (values, state), _ = step()
    for_counts = transform is gs.value_and_grad  # Its one gradient combines losses with different counts.
    assert (ops["allreduce_"], ops["_local_scalar_dense"]) == ((2 if wire_dtype else 1) + for_counts, 0)
    assert all(x.is_meta for x in (*values.values(), *state.values()))


@pytest.mark.usefixtures("fake_world")
def test_a_training_loop_and_the_collectives_on_meta(engine):
    model = gs.broadcast(nn.Linear(3, 3, device="meta"))
    (params, apply), x = gs.functional(model), torch.ones(4, 3, device="meta")
    opt = gs.optimizer(torch.optim.AdamW)
    state = opt.init(params)
    for _ in range(2):
        value, grads = gs.value_and_grad(lambda p: gs.all_mean(apply(p, x)).sum(), engine=engine)(params)
        params, state = opt.step(params, gs.clip_by_global_norm(grads, 1.0), state)
    model(x).sum().backward()
    gs.sync_grads(model)
    assert gs.all_mean({"a": gs.Mean(grads, x.sum()), "b": value, "c": x.long(), "d": 1})["d"].is_meta


class StrictDevice(TorchDispatchMode):
    """Holds meta tensors to the rules of MPS, which has no float64, and of CUDA, where a copy may block."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        made = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_meta]
        assert all(x.dtype != torch.float64 for x in made), func
        if made and func.overloadpacket.__name__ in ("_to_copy", "copy_", "_foreach_copy_"):
            is_from_host = any(x.is_cpu for x in tree_leaves(args) if isinstance(x, torch.Tensor))
            assert not is_from_host or (kwargs or {}).get("non_blocking") or args[-1] is True, func
        return result


@pytest.mark.usefixtures("fake_world")
@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"sync": False}], ids=str)
@pytest.mark.parametrize("pieces", [None, 2])
def test_a_float32_step_makes_no_float64_and_no_blocking_copy(engine, place, options, pieces):
    """`place` is where the 0-d weights, counts, losses and loss scale are."""
    half, three = torch.tensor(0.5, device=place), torch.tensor(3, device=place)

    def fn(w, state, x):
        y = w * x
        losses = {"plain": y.mean(), "counted": gs.Mean(y.sin().sum(), three), "constant": half * 2}
        return losses, {"mean": state["mean"] + y.detach().mean(), "rate": state["rate"] * 0.5}

    scale = gs.LossScale(torch.tensor(8.0, device=place))
    step = gs.value_and_grad(
        fn, weights={"plain": half}, loss_scale=scale, has_state=True, engine=engine, **options
    )
    w, x = torch.ones(4, device="meta"), torch.ones(2, 4, device="meta")
    state = {"mean": torch.zeros((), device="meta"), "rate": 1.0}
    batch = gs.Microbatches.split(x, pieces) if pieces else x
    step(w, state, batch)
    with StrictDevice():
        (values, _), grad = step(w, state, batch)
    assert {(x.dtype, x.device.type) for x in (*values.values(), grad)} == {(torch.float32, "meta")}


@pytest.mark.parametrize("size", [127, 128])
def test_a_bfloat16_wire_is_refused_on_many_ranks(size):
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    with refused("128 ranks") if size == 128 else contextlib.nullcontext():
        gs.grad(lambda w: w.sum(), wire_dtype=torch.bfloat16)(torch.ones(2, device="meta"))


def test_the_arithmetic_that_stays_on_the_device_equals_the_hosts(ranks):
    def work(world):
        step = busy_step("cpu", "func", rank=world.rank)
        on_host = step()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(scalars, "is_free_to_read", lambda tensor: False)
            return on_host, step()

    assert_exact(*ranks(2, work)[0])


@needs_gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_cuda_equals_the_cpu_and_a_steady_step_never_waits(engine, compiled):
    step = busy_step("cuda", engine, compile=compiled)
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(result, busy_step("cpu", engine)(), check_device=False)


@needs_gpu
def test_two_cuda_ranks_equal_two_cpu_ranks(ranks):
    """Over NCCL with two GPUs, and over gloo with one."""

    def work():
        world = gs.init()
        step = busy_step(world.device, "func", rank=world.rank)
        (values, state), grads = [step() for _ in range(3)][-1]
        gs.check_replicas(grads)
        return [{name: x.cpu() for name, x in tree.items()} for tree in (values, state, grads)]

    results = gs.launch(work, nprocs=2)
    (values, state), grads = ranks(2, lambda world: busy_step("cpu", "func", rank=world.rank)())[0]
    assert_same_bits(results)
    torch.testing.assert_close(results[0], [values, state, grads])


@needs_gpu
def test_cuda_checkpoints_replay_dropout(engine):
    def grad(checkpoint):
        torch.manual_seed(0)
        step = gs.grad(lambda w: checkpoint(lambda w: nn.functional.dropout(w) * w, w).sum(), engine=engine)
        return step(torch.ones(64, device="cuda"))

    assert torch.equal(grad(gs.checkpoint), grad(lambda fn, w: fn(w)))
