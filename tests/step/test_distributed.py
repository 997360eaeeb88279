"""Sharded parameters, overlap and small buckets, against one process."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import gradsync as gs
from tests.reference import (
    assert_exact,
    assert_same_bits,
    plain_grad,
    randn,
    refused,
    small_buckets,
    without_inductor,
)

WORLDS = [(1, None), (2, None), (3, None), (4, None), (4, (2, 2))]


def parameters():
    """Uneven leaves, one with fewer rows than ranks, a 0-d one, a complex one, and one stored transposed."""
    params = {
        "trunk": randn(5, 3).t(),
        "one": randn(5),
        "two": randn(1, 5),
        "gain": randn(),
        "idle": randn(7, 2),
    }
    return params | {"phase": torch.complex(randn(5), randn(5)), "empty": randn(0, 2)}


def losses(p, x, tag=gs.tag, mean=gs.Mean, slope=gs.penalties.input_grad):
    h = (x @ p["trunk"]).tanh() * p["gain"]
    y, keep = tag(h.softmax(1), "a") * h, x[:, 0] > 0
    return {
        "one": mean((y * p["phase"]).abs().matmul(p["one"]).sin().sum(), len(x)),
        "two": mean(((y @ p["two"].T).square()[:, 0] * keep).sum(), keep.sum()),
        "penalty": mean(slope(lambda x: (x @ p["trunk"]).tanh() @ p["one"], x).square().sum(), len(x)),
    }


def reference(params, x):
    """The values, and each loss's gradient with "two" stopped at the tag."""

    def slope(f, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(f(x).sum(), x, create_graph=True)[0]

    def plain(p, name):
        return losses(p, x, lambda a, _: a.detach() if name == "two" else a, torch.div, slope)[name]

    names = ("one", "two", "penalty")
    rows = {name: plain_grad(lambda p, name=name: plain(p, name), params) for name in names}
    return {name: plain(params, name).detach() for name in names}, rows


@pytest.mark.parametrize(("size", "shape"), WORLDS)
def test_every_combination_equals_one_process(ranks, engine, size, shape):
    params, x = parameters(), randn(11, 3)
    values, rows = reference(params, x)
    rows["penalty"] = {name: 0.5 * grad for name, grad in rows["penalty"].items()}
    rows["one"]["gain"] = torch.zeros_like(params["gain"])
    total = {name: sum(row[name] for row in rows.values()) for name in params}

    def work(world):
        mesh = shape and init_device_mesh("cpu", shape)
        shuffled = dict(reversed(params.items())) if world.rank % 2 else params
        sharded = gs.distribute(shuffled, mesh=mesh)
        trees = [shuffled, sharded, sharded | {"one": params["one"]}]
        options = {"weights": {"penalty": 0.5}, "stop": {"two": "a"}, "loss_scale": 8, "engine": engine}
        options["masks"] = {"one": gs.mask(params, without="gain")}
        results = []
        for buckets, tree, overlap in itertools.product(
            [contextlib.nullcontext, small_buckets], trees, [False, True]
        ):
            with buckets():
                step = gs.value_and_grad(losses, overlap=overlap, **options)
                # Ranks may mix whole batches with micro-batches.
                for is_split in (False, True, world.rank == 0):
                    found, grads = step(
                        tree, gs.Microbatches.split(gs.shard(x), 2) if is_split else gs.shard(x)
                    )
                    for name, grad in grads.items():
                        assert getattr(grad, "placements", None) == getattr(tree[name], "placements", None)
                    results.append((found, gs.replicate(grads)))
                    assert_exact(results[-1], (values, total))
                found, jac = gs.value_and_jacobian(losses, overlap=overlap, **options)(tree, gs.shard(x))
                assert_exact((found, {name: gs.replicate(jac[name]) for name in jac}), (values, rows))
        return results

    assert_same_bits(ranks(size, work))


def test_each_rank_holds_its_share_of_a_gradient(ranks):
    def work(world):
        params = gs.distribute({"w": torch.ones(4000, 3), "b": torch.ones(4000).half()})
        grads = gs.grad(lambda p: p["w"].sum() + p["b"].sum())(params)
        assert grads["b"].dtype == torch.float16
        return [x.to_local().untyped_storage().nbytes() for x in (*params.values(), grads["w"])]

    assert ranks(4, work) == [[12_000, 2_000, 16_000]] * 4  # The gradients share one buffer, in float32.


def test_the_other_options_and_transforms(ranks, engine):
    params, x = {"w": randn(3, 3), "idle": randn(3)}, randn(8, 3)

    def loss(p, x, teacher):
        return (x @ p["w"] - x @ teacher["w"].T).square().mean()

    expected = plain_grad(lambda p: loss(p, x, params), params)

    def work(world):
        sharded, mine = gs.distribute(params), gs.shard(x)
        grads = gs.grad(loss, unused="none", engine=engine)(sharded, mine, teacher=sharded)
        assert_exact(gs.replicate(grads), expected | {"idle": None})
        narrow = gs.grad(loss, wire_dtype=torch.bfloat16, engine=engine)(sharded, mine, sharded)
        torch.testing.assert_close(gs.replicate(narrow), expected, rtol=0.02, atol=0.02)
        own = gs.grad(loss, sync=False, engine=engine)(sharded, mine, sharded)
        assert_exact(own, plain_grad(lambda p: loss(p, mine, params), params))
        assert_exact(gs.evaluate(loss)(sharded, mine, sharded), loss(params, x, params))
        absent = gs.grad(loss, engine=engine)(sharded, gs.Microbatches([] if world.rank else [x]), sharded)
        assert_exact(gs.replicate(absent), expected)

        step = gs.grad(lambda p, x: gs.all_gather(x @ p["w"]).logsumexp(0).sum(), overlap=True, engine=engine)
        assert_exact(
            gs.replicate(step(sharded, mine)), plain_grad(lambda p: (x @ p["w"]).logsumexp(0).sum(), params)
        )
        assert gs.verify(step, sharded, x)
        assert "reduce-scatter" in str(step.explain(sharded, mine))

    ranks(2, work)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_compiled(ranks):
    params, x = {"w": randn(3, 3)}, randn(8, 3)

    def work(world):
        with without_inductor():
            step = gs.grad(lambda p, x: (x @ p["w"]).sin().mean(), compile=True, overlap=True)
            assert "Overlap: none, since a compiled graph" in str(step.explain(params, x))
            return [gs.replicate(step(gs.distribute(params), gs.shard(x))) for _ in range(2)]

    assert_exact(ranks(2, work), [[plain_grad(lambda p: (x @ p["w"]).sin().mean(), params)] * 2] * 2)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(7, 4), nn.GRU(4, 4), nn.Linear(4, 7)
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad_(False)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens.T))[0]).logsumexp(-1).mean()


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("route", ["optimizer", "assign_grads"])
def test_one_added_line_shards_a_training_script(ranks, engine, size, route):
    model, tokens = Tied().double(), torch.randint(7, (6, 3))

    def work(world):
        params, apply = gs.functional(gs.distribute(model))
        torch_opt = torch.optim.AdamW(model.parameters(), lr=0.1)
        assert model.head.weight is model.embed.weight
        assert not isinstance(model.head.bias, DTensor)  # `apply` needs a frozen one whole.
        step, opt = gs.grad(apply, engine=engine), gs.optimizer(torch.optim.AdamW, lr=0.1)
        state = opt.init(params)
        for _ in range(3):
            grads = gs.clip_by_global_norm(step(params, gs.shard(tokens)), 0.1)
            if route == "optimizer":
                params, state = opt.step(params, grads, state)
            else:
                gs.assign_grads(model, grads)
                torch_opt.step()
                torch_opt.zero_grad()
        moments = state["embed.weight"] if route == "optimizer" else torch_opt.state[model.embed.weight]
        assert len(moments["exp_avg"].to_local()) == len(torch.arange(7).chunk(size)[world.rank])
        if route == "optimizer":
            gs.assign_params(model, params)
        return gs.replicate(model).state_dict(), model(tokens).detach()

    results, torch_opt = ranks(size, work), torch.optim.AdamW(model.parameters(), lr=0.1)
    for _ in range(3):
        torch_opt.zero_grad()
        model(tokens).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        torch_opt.step()
    torch.testing.assert_close(results, [(model.state_dict(), model(tokens))] * size, rtol=1e-9, atol=1e-9)


def test_bad_input(ranks):
    def work(world):
        mesh, w = init_device_mesh("cpu", (2,)), torch.ones(4, 4)
        with refused("'w'", "Shard(dim=1)", "gs.distribute"):
            gs.grad(lambda p: p["w"].sum())({"w": distribute_tensor(w, mesh, [Shard(1)])})
        with pytest.raises(gs.ReplicaError, match="'w'"):
            gs.distribute({"w": w * world.rank})
        with refused("masks['loss']", "gs.replicate"):
            gs.grad(torch.sum, masks={"loss": gs.distribute(w)})(w)
        with refused("both `group` and `mesh`"):
            gs.distribute(w, group=dist.group.WORLD, mesh=mesh)
        with refused("DeviceMesh"):
            gs.distribute(w, mesh=(1, 2))
        with refused("fully_shard"):
            gs.distribute(fully_shard(nn.Linear(2, 2), mesh=mesh))
        with refused("leave out gs.sync_grads"):
            gs.sync_grads(gs.distribute(nn.Linear(2, 2)))
        used = nn.Linear(2, 2)
        used(torch.ones(2)).sum().backward()
        with refused("'weight'", "zero_grad"):
            gs.distribute(used)
        early = torch.optim.SGD((layer := nn.Linear(2, 2)).parameters())
        gs.distribute(layer)
        with refused("Make the optimizer after gs.distribute"):
            early.step()
        alone = [dist.new_group([rank]) for rank in range(2)][world.rank]
        with refused("ranks 0-1", "same `group`"):
            gs.grad(torch.sum, group=alone)(gs.distribute(w))

    ranks(2, work)


def test_leaves_on_different_meshes(ranks):
    def work(world):
        mesh, w = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")), torch.tensor([1.0, 2.0])
        params = {name: gs.distribute(w, mesh=mesh[name]) for name in "ab"}
        grads = gs.replicate(gs.grad(lambda p: p["a"] @ p["b"])(params))
        return {name: grad.tolist() for name, grad in grads.items()}

    assert ranks(4, work) == [{"a": [1, 2], "b": [1, 2]}] * 4
