"""A class from outside torch resumes from a distributed checkpoint and steps shards, or raises."""

import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import optim
from torch.testing import assert_close

import gradsync as gs
from tests.distributed_leaves import Traffic, gathered, mesh_of, placements, spread_out
from tests.optim.test_optimizer import Plain, same
from tests.optim.test_third_party import Homemade
from tests.optim.test_torch_state import Subclass

package = pytest.importorskip("pytorch_optimizer")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is .*single process")


class Layerwise(optim.Optimizer):
    """Scales each update by the leaf's norm and size, and keeps a number for each column."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for param in (x for x in group["params"] if x.grad is not None):
                total = self.state[param].setdefault("total", torch.zeros_like(param)).add_(param.grad)
                columns = self.state[param]["columns"] = self.state[param].get("columns", 0) + total.sum(0)
                param.sub_((total / total.norm() + columns / param.numel()) * group["lr"] / group["count"])


class ByFanIn(optim.SGD):
    """Uses only elementwise operators, but its rate depends on the shape."""

    def step(self, closure=None):
        for param in (x for group in self.param_groups for x in group["params"] if x.grad is not None):
            param.sub_(param.grad, alpha=1 / param.numel())


class Clipping(optim.SGD):
    def step(self, closure=None):
        torch.nn.utils.clip_grad_norm_([x for group in self.param_groups for x in group["params"]], 100)
        super().step()


class Late(optim.SGD):
    """From its twentieth step on it keeps more, and takes a norm."""

    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            state["count"] = state.get("count", 0) + 1
            if state["count"] >= 20:
                state["norm"] = param.grad.norm()


def make_tree():
    shapes = {"uneven": (5, 3), "one row": (1, 4), "vector": (2,), "scalar": (), "plain": (3, 2)}
    return {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}


def test_classes_step_shards_or_gathered_leaves_as_in_one_process(ranks):
    on_shards = [(Subclass, {"fused": True}), (package.Lion, {}), (package.AdaBelief, {})]
    by_leaf = [(Layerwise, {}), (ByFanIn, {}), (package.LARS, {"momentum": 0.9})]

    def on_rank(world, shape):
        mesh = mesh_of(shape)
        for cls, hyper in on_shards + by_leaf:
            start = make_tree()
            opt, plain = gs.optimizer(cls, lr=0.1, **hyper), Plain(cls, start, lr=0.1, **hyper)
            params = spread_out(start, mesh)
            state, placed = opt.init(params), placements(params)
            for step in range(3):
                grads = make_tree() | ({} if step else {"uneven": None})
                given = spread_out(grads, mesh)
                with Traffic() as traffic:
                    params, state = opt.step(params, given, state, donate=step == 1)
                assert bool(traffic.sent) == ((cls, hyper) in by_leaf), cls
                plain.step(grads)
            assert_close(gathered(params), plain.params)
            assert placements(params) == placed
            for name, value in plain.result[1]["uneven"].items():
                assert_close(gathered(state["uneven"][name]), value)
                if getattr(value, "shape", None) == (5, 3):
                    assert placements(state["uneven"][name]) == placed["uneven"]

    for shape in [(3,), (2, 2)]:
        ranks(math.prod(shape), on_rank, shape)


def test_what_would_be_wrong_on_shards_is_refused(ranks):
    def on_rank(world):
        params = gs.distribute(make_tree())
        for opt in (gs.optimizer(Clipping), gs.optimizer(package.Prodigy)):
            with pytest.raises(gs.UsageError, match=r"cannot step distributed.*what it sees of the others"):
                opt.step(params, params, opt.init(params))
        opt = gs.optimizer(Late)
        state = opt.init(params)
        for _ in range(19):
            _, state = opt.step(params, params, state)
        with pytest.raises(gs.UsageError, match=r"Late cannot step distributed.*norm"):
            opt.step(params, params, state)

    ranks(2, on_rank)


def train(world, cls, folder, steps, load=False, save=False):
    """The leaf `vector` gets its first gradient after the checkpoint."""
    place = gs.distribute if world else lambda tree: tree
    torch.manual_seed(100 + load)
    opt, params = gs.optimizer(cls), place(make_tree())
    run = {"params": params, "opt_state": opt.init(params)}
    if load:
        dcp.load(run, checkpoint_id=folder)
    for step in steps:
        torch.manual_seed(step)
        grads = place(
            make_tree() | ({"vector": None} if step < 3 and cls in (optim.AdamW, Layerwise) else {})
        )
        run["params"], run["opt_state"] = opt.step(run["params"], grads, run["opt_state"])
    if save:
        dcp.save(run, checkpoint_id=folder)
    params = opt.eval_params(run["params"], run["opt_state"])
    return gathered(params)


@pytest.mark.parametrize("cls", [optim.AdamW, Homemade, Layerwise, package.Prodigy, package.Lion])
def test_a_checkpoint_loads_into_the_state_from_init(cls, tmp_path):
    train(None, cls, tmp_path, range(2), save=True)
    same(train(None, cls, tmp_path, range(2, 5), load=True), train(None, cls, tmp_path, range(5)))


def test_a_sharded_checkpoint_resumes_on_other_ranks(ranks, tmp_path):
    for cls in (Layerwise, pytest.importorskip("schedulefree").AdamWScheduleFree):
        ranks(2, train, cls, tmp_path / cls.__name__, range(2), False, True)
        resumed = ranks(3, train, cls, tmp_path / cls.__name__, range(2, 5), True)
        assert_close(resumed, [train(None, cls, None, range(5))] * 3)


def test_a_resume_that_lost_what_came_late_raises(tmp_path):
    train(None, Late, tmp_path, range(20), save=True)
    with pytest.raises(gs.UsageError, match="held 2 values when it was saved, and now holds 1"):
        train(None, Late, tmp_path, [20], load=True)
