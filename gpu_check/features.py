"""gradsync on the device, with each rank's share of a batch, against plain autograd on the whole batch.

The reference runs on the CPU, in float64, unless a check says otherwise.
"""

import contextlib
import copy
import functools
import itertools
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

import gradsync as gs
from gpu_check.runner import require

ENGINES = ("auto", "func", "autograd")
WIDE = 768  # A float64 layer of this width fills a bucket.
torch_checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)


def assert_close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, check_device=False, check_dtype=False
    )


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def mlp(*widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers).double()


def replica(model, world):
    return gs.broadcast(copy.deepcopy(model).to(world.device))


def share(x, world):
    return gs.shard(x.to(world.device))


def row_mean(y):
    """The mean square of each row, averaged over all ranks' rows."""
    return gs.Mean(y.square().flatten(1).mean(1).sum(), len(y))


def plain_grads(loss, model):
    named = dict(model.named_parameters())
    grads = torch.autograd.grad(loss, list(named.values()), retain_graph=True, materialize_grads=True)
    return dict(zip(named, grads, strict=True))


def plain_slope(f, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(f(x).sum(), x, create_graph=True)[0]


def plain_training(model, x, steps):
    """The parameters after some steps of clipped AdamW."""
    model = copy.deepcopy(model)
    opt = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(steps):
        opt.zero_grad()
        model(x).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        opt.step()
    return dict(model.named_parameters())


def engines(world):
    """Losses with different counts, a stop and a penalty, whole and in micro-batches, summed and apart."""
    model, x = mlp(3, 5, 2), randn(11, 3)
    y = model(x)
    plain = {
        "fit": y.square().mean(),
        "kept": (y.detach() * y.sin())[x[:, 0] > 0].sum(1).mean(),
        "penalty": plain_slope(model, x).square().mean(),
    }
    rows = {name: plain_grads(loss, model) for name, loss in plain.items()}
    params, apply = gs.functional(replica(model, world))

    def losses(params, x):
        y, keep = apply(params, x), x[:, 0] > 0
        return {
            "fit": row_mean(y),
            "kept": gs.Mean(((gs.tag(y, "y") * y.sin()).sum(1) * keep).sum(), keep.sum()),
            "penalty": row_mean(gs.penalties.input_grad(lambda x: apply(params, x), x)),
        }

    for engine in ENGINES:
        for batch in (share(x, world), gs.Microbatches.split(share(x, world), 2)):
            options = {"stop": {"kept": "y"}, "engine": engine}
            result = gs.value_and_grad(losses, **options)(params, batch)
            assert_close(result, (plain, plain_grads(sum(plain.values()), model)))
            gs.check_replicas(result)
            _, jacobian = gs.value_and_jacobian(losses, **options)(params, batch)
            assert_close({name: jacobian[name] for name in rows}, rows)


def checkpoints(world):
    """Nested checkpoints, and a penalty inside torch's. Dropout is compared on the device."""
    model, x = mlp(3, 5, 3), randn(11, 3)
    params, apply = gs.functional(replica(model, world))

    def nested(params, x):
        block = functools.partial(apply, params)
        return row_mean(gs.checkpoint(lambda h: block(gs.checkpoint(block, h)), x))

    def penalty(params, x):
        return row_mean(torch_checkpoint(lambda x: gs.penalties.input_grad(lambda x: apply(params, x), x), x))

    def dropped(w):
        return F.dropout(w) * w

    for engine in ENGINES:
        grads = gs.grad(nested, engine=engine)(params, share(x, world))
        assert_close(grads, plain_grads(model(model(x)).square().mean(), model))
        if engine != "func":  # torch.func refuses torch's checkpoint.
            grads = gs.grad(penalty, engine=engine)(params, share(x, world))
            assert_close(grads, plain_grads(plain_slope(model, x).square().mean(), model))
        w = randn(64).to(world.device)
        torch.manual_seed(1)
        expected = plain_slope(dropped, w)
        torch.manual_seed(1)
        assert_close(gs.grad(lambda w: gs.checkpoint(dropped, w).sum(), engine=engine)(w), expected)


def float16(world):
    """A scale that overflows skips the step and is halved. Then a loss too small for float16 is right."""
    model, x = mlp(8, 16, 8), randn(12, 8)
    expected = plain_grads(model(x).square().mean(), model)
    (params, apply), x = gs.functional(replica(model, world).float()), share(x.float(), world)
    opt, small = gs.optimizer(torch.optim.AdamW, fused=True), 2.0**-24

    def loss(params, x):
        with torch.autocast(x.device.type, torch.float16):
            y = apply(params, x)
        assert y.dtype == torch.float16
        return y.float().square().mean() * small

    for engine in ENGINES:
        scale = gs.LossScale(2.0**60)
        finite = gs.all_finite(gs.grad(loss, loss_scale=scale, engine=engine)(params, x))
        assert not finite
        assert scale.update(finite).value == 2.0**59
        grads = gs.grad(loss, loss_scale=gs.LossScale(2.0**32), engine=engine)(params, x)
        assert_close({name: grad / small for name, grad in grads.items()}, expected, 1e-3)
        assert_close(opt.step(params, grads, opt.init(params), skip=~finite)[0], params, 0)


def lstm(world):
    """cuDNN moves the weights that it is given, yet `params` must follow the module after an evaluation."""
    x = randn(7, 5, 3)
    for engine in ("auto", "autograd"):  # torch.func refuses cuDNN's recurrent layers.
        model = nn.LSTM(3, 4, num_layers=2, batch_first=True).double()
        ours = replica(model, world)
        params, apply = gs.functional(ours)
        optimizers = [torch.optim.SGD(each.parameters(), lr=1.0) for each in (model, ours)]

        def loss(params, x, apply=apply):
            return row_mean(apply(params, x)[0])

        for _ in range(3):
            plain = model(x)[0].square().mean()
            assert_close(gs.evaluate(loss)(params, share(x, world)), plain)
            plain.backward()
            gs.assign_grads(ours, gs.grad(loss, engine=engine)(params, share(x, world)))
            for opt in optimizers:
                opt.step()
                opt.zero_grad()
        assert_close(params, dict(model.named_parameters()))


def synced_batchnorm(world):
    """Uneven shares, with a second derivative, and the running statistics."""
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh()).double()
    x, ours = randn(7, 2, 5, 5), gs.sync_batchnorm(replica(model, world))
    expected = plain_grads(model(x).square().mean(), model), copy.deepcopy(dict(model.named_buffers()))
    second = plain_grads(plain_slope(model, x).square().mean(), model)
    params, state, apply = gs.functional_with_state(ours)

    def fit(params, state, x):
        y, state = apply(params, state, x)
        return row_mean(y), state

    def penalty(params, x):
        return row_mean(gs.penalties.input_grad(lambda x: apply(params, state, x)[0], x))

    for engine in ENGINES:
        assert_close(gs.grad(fit, has_state=True, engine=engine)(params, state, share(x, world)), expected)
        assert_close(gs.grad(penalty, engine=engine)(params, share(x, world)), second)

    gs.assign_params(ours, params, state)
    (ours(share(x, world)).square().mean((1, 2, 3)).sum() * world.size / len(x)).backward()
    gs.sync_grads(ours)
    assert_close({name: param.grad for name, param in ours.named_parameters()}, expected[0])


def collectives_in_a_loss(world):
    model, x = mlp(3, 4), randn(11, 3)
    expected = plain_grads((model(x) @ model(x).T).logsumexp(1).mean(), model)
    params, apply = gs.functional(replica(model, world))

    def loss(params, x):
        y = gs.all_gather(apply(params, x))
        return (y @ y.T).logsumexp(1).mean()

    for engine in ENGINES:
        assert_close(gs.grad(loss, engine=engine)(params, share(x, world)), expected)


def overlap(world):
    """Several buckets, in the first step's order and in the order that it learns, and on a bfloat16 wire."""
    model, x = mlp(*[WIDE] * 4), randn(11, WIDE)
    expected = plain_grads(model(x).square().mean(), model)
    params, apply = gs.functional(replica(model, world))

    def loss(params, x):
        return row_mean(apply(params, x))

    for engine in ("func", "autograd"):
        step = gs.grad(loss, overlap=True, engine=engine)
        for batch in (share(x, world), gs.Microbatches.split(share(x, world), 2)):
            assert_close(step(params, batch), expected, 1e-12)
    assert "Overlap: during" in str(step.explain(params, share(x, world)))
    narrow = gs.grad(loss, overlap=True, wire_dtype=torch.bfloat16)(params, share(x, world))
    for name, grad in narrow.items():
        assert (grad.cpu() - expected[name]).norm() < 0.02 * expected[name].norm()


def sharding(world):
    """Training by both routes, with uneven leaves, large ones, and one with fewer rows than ranks."""
    model, x = mlp(3, WIDE, WIDE + 1, WIDE, 1), randn(11, 3)
    expected = plain_training(model, x, steps=2)
    for is_functional in (True, False):
        ours = gs.distribute(replica(model, world))
        params, apply = gs.functional(ours)
        step = gs.grad(lambda p, x, apply=apply: row_mean(apply(p, x)), overlap=is_functional)
        opt, torch_opt = (
            gs.optimizer(torch.optim.AdamW, lr=0.01),
            torch.optim.AdamW(ours.parameters(), lr=0.01),
        )
        state = opt.init(params)
        for _ in range(2):
            grads = gs.clip_by_global_norm(step(params, share(x, world)), 0.1)
            assert len(grads["0.weight"].to_local()) == WIDE // world.size
            if is_functional:
                params, state = opt.step(params, grads, state)
            else:
                gs.assign_grads(ours, grads)
                torch_opt.step()
                torch_opt.zero_grad()
        assert_close(gs.replicate(params), expected, 1e-8)


def blocks(world):
    """A block at a time: with a penalty, under a checkpoint and autocast, and with work on rank 0 alone."""
    model, x = mlp(3, WIDE, WIDE + 1, WIDE, WIDE, 1), randn(11, 3)
    ours, own = gs.distribute(replica(model, world)), share(x, world)

    def fit(model, x):
        return row_mean(model(x))

    def penalty(model, x):
        return row_mean(gs.penalties.input_grad(model, x))

    def recomputed(model, x):
        return row_mean(torch_checkpoint(model, x))

    def mixed(model, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return row_mean(model(x).float())

    expected = plain_grads(model(x).square().mean(), model)
    second = plain_grads(plain_slope(model, x).square().mean(), model)
    for loss, grads in [(fit, expected), (penalty, second), (recomputed, expected)] * 2:
        assert_close(gs.replicate(gs.grad(loss)(ours, own)), grads)
    pieces = gs.Microbatches(list(x.to(world.device).split(6)) if world.is_main else [])
    assert_close(gs.replicate(gs.grad(fit)(ours, pieces)), expected)
    narrow = gs.replicate(gs.grad(mixed)(gs.distribute(replica(model, world).float()), own.float()))
    for name, grad in narrow.items():
        assert (grad.cpu() - expected[name]).norm() < 0.1 * expected[name].norm()


def local_experts(world):
    """Each rank applies its own experts to all ranks' rows."""
    whole, x = {"scale": randn(3), "experts": randn(4, 3, 3)}, randn(11, 3)
    expected = torch.func.grad(lambda p: ((x * p["scale"]) @ p["experts"]).tanh().sum(0).square().mean())(
        whole
    )
    params = gs.distribute({name: leaf.to(world.device) for name, leaf in whole.items()})

    def loss(p, x):
        return gs.all_sum((gs.all_gather(x * p["scale"]) @ p["experts"]).tanh().sum(0)).square().mean()

    assert_close(gs.replicate(gs.grad(loss, local="experts")(params, share(x, world))), expected)


def save_and_resume(world):
    """One sharded step, then a second on a module from the meta device that gs.load has filled."""
    model, x, path = mlp(3, 5, 1), randn(11, 3), Path(tempfile.gettempdir()) / "checkpoint"
    opt = gs.optimizer(torch.optim.AdamW, lr=0.01)
    for is_resumed in (False, True):
        ours = gs.distribute(copy.deepcopy(model).to("meta") if is_resumed else replica(model, world))
        state = gs.load(path, (ours, opt.init(ours)))[1] if is_resumed else opt.init(ours)
        params, apply = gs.functional(ours)
        grads = gs.grad(lambda p, x, apply=apply: row_mean(apply(p, x)))(params, share(x, world))
        params, state = opt.step(params, gs.clip_by_global_norm(grads, 0.1), state)
        gs.save(path, (params, state))
    assert_close(gs.replicate(params), plain_training(model, x, steps=2), 1e-8)


def init_and_gathered(world):
    """A module from the meta device draws the random numbers that a whole one does on the device."""

    def init(sub):
        if isinstance(sub, nn.Linear):
            sub.reset_parameters()

    model, x = mlp(3, 5, 1).to(world.device), randn(11, 3).to(world.device)
    torch.manual_seed(1)
    ours = gs.distribute(copy.deepcopy(model).to("meta"), init=init)
    torch.manual_seed(1)
    with gs.gathered(ours):
        assert_close(ours(x), model.apply(init)(x))


def all_to_all(world):
    """Every rank sends all its rows to the last, so the others get none."""
    w, x = randn(3), randn(11, 3)

    def loss(w, x):
        arrived = gs.all_to_all(x * w, [0] * (world.size - 1) + [len(x)])
        return gs.Mean(arrived.cumsum(0).square().sum(), len(arrived))

    expected = torch.func.grad(lambda w: (x * w).cumsum(0).square().sum() / len(x))(w)
    assert_close(gs.grad(loss)(w.to(world.device), share(x, world)), expected)


@contextlib.contextmanager
def never_waiting(device):
    """On a GPU, whatever makes the host wait for it raises."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


def module_as_the_parameters(world):
    """With a frozen layer, BatchNorm's buffers and a reentrant checkpoint, and no wait in a steady step."""
    model, x = nn.Sequential(mlp(3, 4, 4), nn.BatchNorm1d(4).double(), mlp(4, 4, 2)), randn(11, 3)
    model[2][0].requires_grad_(False)
    ours, own = gs.sync_batchnorm(replica(model, world)), share(x, world)
    opt, plain_opt = gs.optimizer(torch.optim.SGD, lr=0.1), torch.optim.SGD(model.parameters(), lr=0.1)
    step = gs.grad(
        lambda m: row_mean(torch.utils.checkpoint.checkpoint(m[2], m[1](m[0](own)), use_reentrant=True))
    )
    state = opt.init(ours)
    for number in range(4):
        with never_waiting(world.device) if number > 1 else contextlib.nullcontext():
            ours, state = opt.step(ours, step(ours), state)
        plain_opt.zero_grad()
        model(x).square().mean().backward()
        plain_opt.step()
    assert_close(ours.state_dict(), model.state_dict())


def steady_step_never_waits(world):
    """A whole training step, with a count on the device, a loss scale, clipping and the optimizer."""
    model, x = mlp(3, WIDE, WIDE, WIDE, 2), randn(11, 3)
    expected, x = plain_training(model, x, steps=4), share(x, world)
    opt = gs.optimizer(torch.optim.AdamW, lr=0.01, fused=True)

    def train(apply, options, params, state, scale):
        def loss(params, x):
            return gs.Mean.of(apply(params, x).square().mean(), x[:, 0].isfinite().sum())

        grads = gs.grad(loss, loss_scale=scale, **options)(params, x)
        finite = gs.all_finite(grads)
        return *opt.step(params, gs.clip_by_global_norm(grads, 0.1), state, skip=~finite), scale.update(
            finite
        )

    variants = [({}, False), ({"engine": "autograd", "overlap": True}, False), ({"overlap": True}, True)]
    for options, is_sharded in variants:
        ours = replica(model, world)
        params, apply = gs.functional(gs.distribute(ours) if is_sharded else ours)
        run = params, opt.init(params), gs.LossScale()
        for number in range(4):  # The first steps compare the replicas in full, and learn the buckets' order.
            with never_waiting(world.device) if number > 1 else contextlib.nullcontext():
                run = train(apply, options, *run)
        assert_close(gs.replicate(run[0]), expected, 1e-5)
    return None if world.device.type == "cuda" else "results only: a CPU has nothing to wait for"


def blocks_never_wait(world):
    """A steady step on a distributed module, with a count on the device."""
    model, x = mlp(3, WIDE, WIDE, WIDE, 2), randn(11, 3)
    expected = plain_grads(model(x).square().mean(), model)
    ours, x = gs.distribute(replica(model, world)), share(x, world)
    step = gs.grad(lambda m, x: gs.Mean.of(m(x).square().mean(), x[:, 0].isfinite().sum()))
    for number in range(4):
        with never_waiting(world.device) if number > 1 else contextlib.nullcontext():
            grads = step(ours, x)
    assert_close(gs.replicate(grads), expected)
    return None if world.device.type == "cuda" else "results only: a CPU has nothing to wait for"


def jitted_step(world):
    """A whole step under `gs.jit`, with CUDA graphs, a changing rate, fixed addresses and no wait."""
    if world.device.type == "cuda":
        require("triton")
    model, x = mlp(3, 2), randn(11, 3)
    expected, x = plain_training(model, x, steps=6), share(x, world)
    params, apply = gs.functional(replica(model, world))
    opt, gradient = (
        gs.optimizer(torch.optim.AdamW, lr=0.01),
        gs.value_and_grad(lambda p, x: row_mean(apply(p, x))),
    )

    def train(params, state, x, rate):
        value, grads = gradient(params, x)
        hyper, grads = {"lr": 0.01 / rate}, gs.clip_by_global_norm(grads, 0.1)
        return *opt.step(params, grads, state, hyper=hyper, lr_scale=rate, donate=True), 1 * value

    step = gs.jit(train, donate_argnums=(0, 1), mode="reduce-overhead")
    state, addresses, values = opt.init(params), [x.data_ptr() for x in params.values()], []
    for number in range(6):  # The first steps compile, compare the replicas in full, and record the graphs.
        with never_waiting(world.device) if number > 3 else contextlib.nullcontext():
            params, state, value = step(params, state, x, 1.0 + number)
        values.append(value)
    assert_close(params, expected, 1e-6)
    assert [x.data_ptr() for x in params.values()] == addresses
    assert len({float(value) for value in values}) == 6, "a later call has overwritten a result"
    assert not step.explain().eager
    return None if world.device.type == "cuda" else "results only: a CPU has no CUDA graphs"
