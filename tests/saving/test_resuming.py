"""What `gs.save` wrote comes back, on any number of ranks."""

import argparse
import collections
import random
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import gradsync as gs
from tests.distributed_leaves import placements
from tests.modules.test_distribute import PeakBytes
from tests.reference import refused
from tests.saving.common import assert_identical, net, on_meta, whole

TOKENS = torch.arange(24).view(12, 2) % 7
DATA = Path(__file__).parents[1] / "data"


def train(world, steps, mesh=None, load=None, save=None):
    """A run with every kind of state, from a start that depends on whether it resumes."""
    model = net(seed=1 if load else 0)
    params, apply = gs.functional(model)
    if mesh:
        params = gs.distribute(params, mesh=init_device_mesh("cpu", mesh))
    opt, rule = gs.optimizer(torch.optim.AdamW, lr=0.1), gs.rules.MConFIG()
    run = {"params": params, "opt": opt.init(params), "rule": rule.init(["a", "b"]), "step": 0}
    run |= {"scale": gs.LossScale(4.0, growth_interval=3), "fixed": [model.head.bias, model.order]}
    if load:
        run = gs.load(load, run, donate=True)

    def losses(params, tokens):
        y = apply(params, tokens)
        return {"a": y.square().mean(), "b": y.logsumexp(-1).mean()}

    while run["step"] < steps:
        _, jac = gs.value_and_jacobian(losses, loss_scale=run["scale"])(run["params"], gs.shard(TOKENS))
        grads, run["rule"] = rule.step(jac, run["rule"])
        run["params"], run["opt"] = opt.step(run["params"], grads, run["opt"])
        run["scale"], run["step"] = run["scale"].update(True), run["step"] + 1
    if save:
        gs.save(save, run)
    return gs.replicate(run)


def test_a_run_continues_bit_for_bit_and_to_rounding_on_other_ranks(ranks, tmp_path):
    path = tmp_path / "new" / "run"
    ranks(3, train, 2, (3,), None, path)
    assert_identical(ranks(3, train, 4, (3,), path), ranks(3, train, 4, (3,)))
    ranks(4, train, 3, (2, 2), path, path)
    ranks(2, train, 4, None, path, path)
    ranks(2, train, 5, (2,), path, path)
    resumed, unbroken = train(None, 6, load=path), train(None, 6)
    assert_identical(resumed.pop("scale"), unbroken.pop("scale"))
    assert_close(resumed, unbroken)
    assert len(list(path.iterdir())) == 2
    assert list(path.parent.iterdir()) == [path]


def test_modules_are_filled_in_place_from_any_layout(ranks, tmp_path):
    def save(world):
        pair = [torch.distributed.new_group(ranks) for ranks in ([0, 1], [2, 3])][world.rank // 2]
        gs.save(tmp_path, {"model": gs.distribute(net(0), group=pair)})

    def load(world):
        found = []
        for model in (gs.distribute(on_meta().double()), gs.distribute(net(1)), net(1)):
            parameters = list(model.parameters())
            assert gs.load(tmp_path, {"model": model})["model"] is model
            assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
            found.append(whole(model))
        return found

    ranks(4, save)
    expected = net(0)
    assert_identical(ranks(3, load), [[whole(expected)] * 3] * 3)
    as_tree = {
        name: torch.zeros_like(x) for name, x in [*expected.named_parameters(), *expected.named_buffers()]
    }
    assert_close(gs.load(tmp_path, {"model": as_tree})["model"], {k: whole(expected)[k] for k in as_tree})
    assert not any(x.any() for x in as_tree.values())
    with pytest.warns(UserWarning, match="single process"):
        dcp.load({"model": as_tree}, checkpoint_id=tmp_path)
    assert torch.equal(as_tree["embed.weight"], expected.embed.weight)


def test_a_rank_holds_its_shards_and_one_chunk(ranks, tmp_path):
    def make():
        return nn.Sequential(*[nn.Linear(200, 200) for _ in range(16)])

    def work(world):
        model = on_meta(make)
        with PeakBytes() as memory:
            gs.load(tmp_path, gs.distribute(model))
        return memory.peak / sum(x.numel() * 4 for x in model.parameters())

    gs.save(tmp_path, make())
    assert all(1 / 4 <= share < 1 / 4 + 1.5 / 16 for share in ranks(4, work))


def test_a_torch_optimizer_and_its_scheduler(ranks, tmp_path):
    def work(world, steps, is_sharded):
        model = gs.distribute(net(0)) if is_sharded else net(0)
        params, apply = gs.functional(model)
        opt = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=0.1)
        run = {"model": model, "opt": opt, "schedule": torch.optim.lr_scheduler.StepLR(opt, 3)}
        if world and (tmp_path / "run").exists():
            gs.load(tmp_path / "run", run)
        for _ in range(steps):
            gs.assign_grads(model, gs.grad(lambda p: apply(p, gs.shard(TOKENS)).square().mean())(params))
            opt.step(), opt.zero_grad(), run["schedule"].step()
        if world:
            gs.save(tmp_path / "run", run)
        return whole(model)

    ranks(2, work, 1, False)
    ranks(3, work, 1, True)
    assert_close(ranks(2, work, 3, False)[0], work(None, 5, False))


class Remembering(torch.optim.Optimizer):
    """It keeps state in its attributes and groups, and adds to its state at each step."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})
        self.norms = collections.deque(maxlen=2)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for p in group["params"]:
                self.norms.append(p.grad.norm())
                self.state[p].setdefault("past", []).append(p.grad.clone())
                p -= group["lr"] * sum(self.state[p]["past"]) / sum(self.norms) / group["count"]


@pytest.mark.parametrize("allocate", [{}, {"allocate": False}], ids=str)
def test_an_optimizer_from_outside_torch(tmp_path, allocate):
    def steps(params, state, count):
        for _ in range(count):
            params, state = opt.step(params, {"w": params["w"].cos()}, state)
        return params, state

    opt, start = gs.optimizer(Remembering), {"w": torch.randn(3)}
    gs.save(tmp_path, steps(start, opt.init(start), 3))
    resumed = steps(*gs.load(tmp_path, (start, opt.init(start, **allocate))), 2)
    assert_identical(resumed[0], steps(start, opt.init(start), 5)[0])


def test_what_rounding_took_from_a_16_bit_parameter_survives(ranks, tmp_path):
    def work(world):
        model = gs.distribute(nn.Embedding.from_pretrained(torch.ones(3, 1).bfloat16(), freeze=False))
        opt = gs.optimizer(torch.optim.SGD, lr=2**-11)
        state = gs.load(tmp_path / "run", (model, opt.init(model)))[1] if any(tmp_path.iterdir()) else None
        grads = {"weight": torch.ones_like(model.weight)}
        for _ in range(3):
            _, state = opt.step(model, grads, state or opt.init(model))
        gs.save(tmp_path / "run", (model, state))
        return gs.replicate(model).weight.unique().tolist()

    assert ranks(2, work) == [[1]] * 2
    assert ranks(3, work) == [[1 - 2**-8]] * 3


Pair = collections.namedtuple("Pair", ["first", "second"])


class Counting(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count
        self.register_buffer("edges", (torch.eye(3) * count).to_sparse())

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def test_plain_values_containers_and_odd_tensors(ranks, tmp_path):
    values = {
        "text": "é",
        "history": [{"loss": 0.5}, {"loss": numpy.float64(0.25), "at": (1, 2)}],
        "random": random.Random(0).getstate(),
        "args": argparse.Namespace(out=Path("a b"), rate=1e-3),
        "best": {3: torch.rand(2, 3).T, (1, "a"): {"x", "y"}, "nothing": {}},
    }
    tensors = {
        "empty": torch.zeros(0, 3),
        "flags": torch.tensor([True, False]),
        "turned": torch.randn(5, 2, dtype=torch.complex64).T,
        "pair": Pair(torch.arange(2), 7),
        "mapping": collections.UserDict(a=torch.ones(1)),
    }

    def work(world):
        gs.save(tmp_path, {"tensors": gs.distribute(tensors), "module": Counting(2), **values})
        like = {"text": "", "history": [], "random": None, "args": None, "best": None, "module": Counting(0)}
        loaded = gs.load(tmp_path, like | {"tensors": tensors | {"pair": Pair(torch.zeros(2).int(), 0)}})
        module, found = loaded.pop("module"), loaded.pop("tensors")
        assert module.count == module.edges.to_dense()[1, 1] == 2
        assert_identical(loaded, values)
        assert_identical(found, tensors | {"pair": Pair(torch.arange(2).int(), 7)})
        assert found["turned"].stride() == tensors["turned"].stride()
        assert loaded["best"][3].stride() == (1, 3)
        with refused("Pair", "'tensors.pair'", "`like`"):
            gs.load(tmp_path, None)
        gs.save(tmp_path, torch.ones(3))
        assert gs.load(tmp_path, torch.zeros(3)).sum() == 3

    ranks(2, work)


@pytest.mark.parametrize("name", ["checkpoint_0.2", "checkpoint_0.2.pt"])
def test_what_release_0_2_stored_loads_and_continues(ranks, name):
    """Two ranks wrote the folder with `dcp.save`, and the same run, made whole, with `torch.save`."""

    def work(world):
        stored, opt = torch.load(DATA / "checkpoint_0.2.pt"), gs.optimizer(torch.optim.AdamW, lr=0.1)
        params = gs.distribute({name: torch.zeros_like(x) for name, x in stored["params"].items()})
        like = {"params": params, "opt_state": opt.init(params), "rule": gs.rules.DBMTL().init(["a", "b"])}
        run = gs.load(DATA / name, like | {"scale": gs.LossScale(), "losses": [], "step": 0})
        assert placements(run["rule"]["averages"]["a"]["w"]) == placements(params["w"])
        loaded = gs.replicate(run)
        for key in ("params", "rule", "scale", "losses", "step"):
            assert_identical(loaded[key], stored[key])
        for path, state in stored["opt_state"].items():
            assert_close({key: loaded["opt_state"][path][key] for key in state}, state, check_dtype=False)
        assert run["opt_state"]["half"]["exp_avg"].dtype == torch.float32
        stepped, _ = opt.step(run["params"], run["params"], run["opt_state"])
        assert_close(
            gs.replicate(stepped), opt.step(stored["params"], stored["params"], stored["opt_state"])[0]
        )

    ranks(3, work)
