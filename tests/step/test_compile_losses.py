"""What a compiled loss may hold: collectives, several counts, nested transforms and checkpoints."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradsync as gs
from tests.reference import (
    assert_exact,
    assert_same_bits,
    module_grads,
    plain_grad,
    randn,
    refused,
    without_inductor,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


def test_collectives_and_synced_batchnorm_equal_one_process(ranks):
    model, x = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Tanh()).double(), randn(3, 3)

    def loss(model, x):
        y = gs.checkpoint(model, x)
        total, rows = gs.all_sum((y.square().sum(0), len(y)))
        return gs.Mean((y / (total / rows) * gs.all_mean(model[0].bias)).sin().sum(), len(x))

    def work(world):
        results = []
        with without_inductor() as graphs:
            for is_compiled in (True, world.rank == 0):  # A graph may also meet a rank that has none.
                mine = gs.sync_batchnorm(copy.deepcopy(model))
                grads = gs.grad(loss, compile=is_compiled)(mine, gs.shard(x))
                results.append((grads, dict(mine.named_buffers())))
        assert len(graphs) == 1
        return results

    results = ranks(2, work)
    y = model(x)
    ((y / y.square().mean(0) * model[0].bias).sin().sum() / 3).backward()
    assert_same_bits(results)
    assert_exact(results[0], [(module_grads(model), dict(model.named_buffers()))] * 2)


def test_inductor_gathers_any_number_of_rows(ranks):
    params, x = {"w": randn(3, 2)}, randn(7, 3)

    def loss(p, x):
        y = x @ p["w"]
        return gs.Mean((y @ gs.all_gather(y).T).logsumexp(1).sum(), len(x))

    def work(world):
        import warnings

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            step = gs.grad(loss, compile=True)
            return [step(params, gs.shard(x[:rows])) for rows in (7, 6)]

    def whole(rows):
        return plain_grad(lambda p: (rows @ p["w"] @ (rows @ p["w"]).T).logsumexp(1).mean(), params)

    assert_exact(ranks(2, work), [[whole(x), whole(x[:6])]] * 2)


def test_collectives_in_pieces_and_with_a_derivative_on_one_rank(ranks):
    w, x = randn(3), randn(10, 3)

    def loss(w, x):
        return (x @ w * gs.all_mean((x @ w).mean())).sin().mean()

    def work(world):
        pieces = gs.Microbatches([x[:2], x[2:4]] if world.rank else [x[4:7], x[7:]])
        with without_inductor():
            assert_exact(gs.grad(loss, compile=True)(w, pieces), gs.grad(loss)(w, pieces))
            with pytest.raises(gs.MismatchError, match="some ranks only"):
                gs.grad(lambda w: gs.all_sum(w.detach() if world.rank else w).sum(), compile=True)(w)

    ranks(2, work)


def test_several_counts_share_a_pass_and_one_of_zero_adds_nothing(ranks):
    params, x = {"trunk": randn(3, 3), "a": randn(3), "b": randn(3)}, randn(6, 3)

    def losses(p, x, keep):
        h = (x @ p["trunk"]).tanh()
        masked = ((h @ p["b"]) * keep).sum() / keep.sum()  # It is NaN if nothing is kept.
        return {"a": gs.Mean((h @ p["a"]).sin().sum(), len(x)), "b": gs.Mean.of(masked, keep.sum())}

    def whole(p, keep):
        h = (x @ p["trunk"]).tanh()
        return (h @ p["a"]).sin().mean() + ((h @ p["b"])[keep].mean() if keep.any() else 0)

    keeps = [torch.arange(6) < kept for kept in (4, 2, 0)]

    def work(world):
        step = gs.grad(losses, compile=True, unused="none")
        with without_inductor() as graphs:
            results = [step(params, gs.shard(x), gs.shard(keep)) for keep in keeps]
            with torch.profiler.profile(acc_events=True) as profile:
                step(params, gs.shard(x), gs.shard(keeps[0]))
        assert sum(event.name == "aten::tanh_backward" for event in profile.events()) == 1
        assert (len(graphs), step.explain(params, x, keeps[0]).passes) == (1, 1)
        return results

    expected = [plain_grad(lambda p, keep=keep: whole(p, keep), params) for keep in keeps]
    expected[2]["b"] = None
    assert_exact(ranks(2, work), [expected] * 2)


def test_a_nested_transform_and_an_inner_optimizer_are_differentiated(graphs):
    opt, x = gs.optimizer(torch.optim.SGD, lr=0.1), randn(4, 3)

    def task(p, x):
        y = (x @ p["w"]).sin()
        return {"fit": y.square().mean(), "size": p["w"].square().sum()}, y

    def meta_loss(p, x):
        step = gs.value_and_grad(task, sync=False, has_aux=True, weights={"size": 0.5})
        (values, y), grads = step(p, x)
        adapted, _ = opt.step(p, grads, {"w": {}, "idle": {}})
        return task(adapted, 2 * x)[0]["fit"] + values["size"] * y.sum()

    def by_hand(p):
        losses, y = task(p, x)
        [slope] = torch.autograd.grad(losses["fit"] + 0.5 * losses["size"], p["w"], create_graph=True)
        return task({"w": p["w"] - 0.1 * slope}, 2 * x)[0]["fit"] + losses["size"] * y.detach().sum()

    params = {"w": randn(3), "idle": randn(2)}
    assert_exact(gs.grad(meta_loss, compile=True)(params, x), plain_grad(by_hand, params))
    with refused("nested transform", "compile=False"):
        gs.grad(gs.grad(torch.sin, sync=False, loss_scale=2), compile=True)(randn())


@pytest.mark.skipif(torch.__version__ < "2.13", reason="dynamo cannot trace requires_grad_()")
def test_a_penalty_by_hand(graphs):
    def loss(p, batch):
        x = batch["x"].requires_grad_()
        mixed = (2 * x.detach()).requires_grad_()
        slopes = torch.autograd.grad(
            (x @ p["w"] * (mixed @ p["w"])).tanh().sum(), (x, mixed), create_graph=True
        )
        return gs.Mean((slopes[0] * slopes[1]).sum(), 1)

    params, x = {"w": randn(3)}, randn(4, 3)
    found = gs.grad(loss, compile=True)(params, {"x": x})
    assert_exact(found, plain_grad(lambda p: loss(p, {"x": x}).total, params))


def test_a_checkpoint_recomputes_with_the_same_dropout(graphs):
    def block(w, x):
        return F.dropout((x * w).tanh(), 0.5).square()

    def loss(w, x):
        y = gs.checkpoint(block, w, x)
        return y.sum(), y

    w, x, step = randn(64), randn(64), gs.grad(loss, has_aux=True, compile=True)
    step(w, x)
    with torch.profiler.profile(acc_events=True) as profile:
        grad, y = step(w, x)
    assert sum(event.name == "aten::tanh" for event in profile.events()) == 2
    assert 0 < (y == 0).sum() < 64
    assert_exact(grad, torch.func.grad(lambda w: (2 * (x * w).tanh() * (y != 0)).square().sum())(w))


def test_a_penalty_through_a_checkpointed_module_that_writes_its_buffers(graphs):
    model, x = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Tanh()).double(), randn(4, 3)
    twin, rows = copy.deepcopy(model), x.clone().requires_grad_()
    step = gs.grad(lambda model: gs.penalties.r1(lambda x: gs.checkpoint(model, x), x), compile=True)
    [slope] = torch.autograd.grad(twin(rows).sum(), rows, create_graph=True)
    (slope.square().sum(1).mean() / 2).backward()
    assert_exact((step(model), dict(model.named_buffers())), (module_grads(twin), dict(twin.named_buffers())))
