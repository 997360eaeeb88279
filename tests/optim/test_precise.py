"""A 16-bit parameter is the rounding of a float32 run."""

import copy
from pathlib import Path

import optree
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import gradsync as gs
from gradsync._optim import precise, skipping
from gradsync._optim.optimizer import pure_step
from tests.distributed_leaves import gathered
from tests.optim.test_optimizer import CLASSES, Plain, any_device, own_part, same  # noqa: F401
from tests.optim.test_third_party import Homemade
from tests.optim.test_torch_state import FUSED

DATA = Path(__file__).parents[1] / "data"
SETTINGS = [
    *((cls, {}) for cls in CLASSES),
    *FUSED,
    (optim.AdamW, {"fused": False}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    (Homemade, {}),
]
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is .*single process")


def make_tree(dtype):
    return {"a": torch.randn(3, 4).to(dtype), "b": torch.randn(5, 3).to(dtype), "full": torch.randn(2, 2)}


def in_float32(tree):
    return optree.tree_map(torch.Tensor.float, tree)


def rounded_like(tree, like):
    return {name: x.to(like[name].dtype) for name, x in tree.items()}


def test_small_updates_add_up():
    def trained(**options):
        opt, w = gs.optimizer(optim.AdamW, lr=1e-4, weight_decay=0, **options), torch.ones(1).bfloat16()
        state = opt.init(w)
        for _ in range(500):
            w, state = opt.step(w, torch.ones_like(w), state)
        return w

    same(trained(), torch.tensor([0.95]).bfloat16())
    assert trained(precise=False) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("cls", "hyper"), SETTINGS)
def test_every_class_gives_the_rounding_of_its_float32_run(cls, hyper, dtype):
    params = make_tree(dtype)
    module = nn.ParameterDict(copy.deepcopy(params))
    opt, plain = gs.optimizer(cls, lr=1e-3, **hyper), Plain(cls, in_float32(params), lr=1e-3, **hyper)
    if cls in (optim.Adam, optim.AdamW) and not hyper:  # Master weights take the fused kernel by default.
        wide = plain.params
        plain.inner = cls([{"params": [wide["a"], wide["b"]], "fused": True}, {"params": [wide["full"]]}])
    state, module_state = opt.init(params), opt.init(module)
    for step in range(7):
        grads = make_tree(dtype)
        grads["a"][0] = 0  # In float16, Adam's eps would be 0, and this would give NaN.
        options = {"skip": torch.tensor(step in (0, 3)), "donate": step % 2 == 1}
        given = (params, own_part(state), state["a"][precise.MASTER])
        kept = copy.deepcopy(given)
        params, state = opt.step(params, grads, state, **options)
        _, module_state = opt.step(module, grads, module_state, **options)
        if not options["donate"]:
            same(given, kept)
        if not options["skip"]:
            plain.step(in_float32(grads))
    same(state["a"][precise.MASTER], plain.params["a"])
    same([params, dict(module)], [rounded_like(plain.params, params)] * 2)


@pytest.mark.usefixtures("any_device")
@pytest.mark.parametrize("cls", [optim.AdamW, optim.RMSprop])
def test_a_flag_on_the_device(cls, monkeypatch):
    monkeypatch.setattr(skipping, "_costs_a_wait", lambda flag: True)
    params, opt = make_tree(torch.bfloat16), gs.optimizer(cls)
    state, plain = opt.init(params), Plain(cls, in_float32(params))
    on_meta = optree.tree_map(lambda x: x.to("meta"), params)
    assert opt.step(on_meta, on_meta, opt.init(on_meta), skip=~gs.all_finite(on_meta))[0]["a"].is_meta
    for skip in (True, False, True, False):
        grads = optree.tree_map(lambda x, skip=skip: x / (not skip), make_tree(torch.bfloat16))
        params, state = opt.step(params, grads, state, skip=torch.tensor(skip), donate=True)
        if not skip:
            plain.step(in_float32(grads))
    assert_close(state["a"][precise.MASTER], plain.params["a"])


@pytest.mark.parametrize("step", [gs.Optimizer.step, pure_step])
def test_an_edit_between_steps_holds_and_spares_the_other_elements(step):
    opt, w = gs.optimizer(optim.SGD, lr=2**-12), torch.ones(4).bfloat16()
    w, state = step(opt, w, w, opt.init(w))
    w.data[:3] = torch.tensor([0, 1 - 2**-8, 1e-6])
    new, state = step(opt, w, torch.zeros_like(w), state)
    same(new, w)
    assert state[""][precise.MASTER].tolist() == [*w[:3].tolist(), 1 - 2**-12]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_pure_update_keeps_small_updates_under_the_compiler_and_has_a_slope():
    opt, w = gs.optimizer(optim.SGD, lr=2**-12), torch.ones(40).bfloat16()

    def steps(w, state):
        for _ in range(2):
            w, state = pure_step(opt, w, torch.ones_like(w), state)
        return w, state

    run, compiled = (w, opt.init(w)), torch.compile(steps, fullgraph=True)
    for _ in range(8):
        run = compiled(*run)
    same(run[0], w - 2**-8)
    same(torch.vmap(torch.func.grad(lambda w: steps(w, opt.init(w))[0]))(w), w)


def test_adamw_holds_twelve_bytes_and_widens_a_few_leaves_at_a_time():
    class Float32InUse(TorchDispatchMode):
        made, peak = (), 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if torch.is_tensor(result) and result.dtype == torch.float32 and not op._schema.is_mutable:
                self.made = [
                    *self.made,
                    torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage()),
                ]
                self.sizes = [*getattr(self, "sizes", ()), result.numel()]
                alive = [size for size, ref in zip(self.sizes, self.made, strict=True) if not ref.expired()]
                self.peak = max(self.peak, sum(alive))
            return result

    params, size = [torch.ones(2**16).bfloat16() for _ in range(16)], 2**20
    opt = gs.optimizer(optim.AdamW, fused=True)
    state, grads = opt.init(params), copy.deepcopy(params)
    with Float32InUse() as in_use:
        params, state = opt.step(params, grads, state, donate=True)
    assert 0 < in_use.peak < size / 4
    assert sum(x.nbytes for x in optree.tree_leaves(state) if x.ndim) == 12 * size


def test_sharded(ranks):
    def on_rank(world):
        for cls, hyper in [
            (optim.AdamW, {"fused": True}),
            (optim.Adafactor, {}),
            (optim.Muon, {}),
            (Homemade, {}),
        ]:
            start, opt = make_tree(torch.bfloat16), gs.optimizer(cls, lr=1e-3, **hyper)
            params, plain = gs.distribute(start), Plain(cls, in_float32(start), lr=1e-3, **hyper)
            state = opt.init(params)
            for step in range(4):
                grads = make_tree(torch.bfloat16)
                params, state = opt.step(params, gs.distribute(grads), state, donate=step % 2 == 1)
                plain.step(in_float32(grads))
            assert state["a"][precise.MASTER].placements == params["a"].placements
            assert_close(gathered(state["a"][precise.MASTER]), plain.params["a"])
            assert_close(gathered(params), rounded_like(plain.params, start))

    ranks(2, on_rank)


def continued(run, place=lambda tree: tree):
    """Small steps from a stored run, and what float32 gives from there. Lost moments would show."""
    hyper, grads = {"lr": 1e-3, "weight_decay": 0, "fused": False}, {"w": -torch.ones(4).bfloat16()}
    plain = Plain(optim.AdamW, in_float32(gathered(run["params"])), **hyper)
    plain.inner.state[plain.params["w"]] = copy.deepcopy(
        in_float32(gathered(own_part(run["opt_state"])["w"]))
    )
    assert plain.inner.state[plain.params["w"]]["exp_avg"][0] == 1.7734375
    opt, params, state = gs.optimizer(optim.AdamW, **hyper), run["params"], run["opt_state"]
    for _ in range(10):
        params, state = opt.step(params, place(grads), state)
        plain.step(in_float32(grads))
    return gathered(state["w"][precise.MASTER]), plain.params["w"]


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_16_bit_state_from_an_earlier_release_continues(release, ranks, tmp_path):
    stored = torch.load(DATA / f"adamw_bfloat16_{release}.pt", weights_only=True)
    dcp.save(stored, checkpoint_id=tmp_path)
    same(*continued(stored))

    def on_rank(world):
        params = gs.distribute({"w": torch.zeros(4).bfloat16()})
        run = {"params": params, "opt_state": gs.optimizer(optim.AdamW, precise=False).init(params)}
        dcp.load(run, checkpoint_id=tmp_path)
        same(*continued(run, gs.distribute))
        run = gs.load(tmp_path, {"params": params, "opt_state": gs.optimizer(optim.AdamW).init(params)})
        same(*continued(run, gs.distribute))

    ranks(2, on_rank)


@pytest.mark.parametrize("cls", [optim.SGD, Homemade])
def test_a_run_may_switch_precise_on_and_off(cls):
    w, hyper = torch.ones(2).bfloat16(), {"momentum": 0.5} if cls is optim.SGD else {}
    plain, state = Plain(cls, {"w": w.float()}, lr=0.25, **hyper), {"": {}}
    for is_precise in (False, True, False):
        w, state = gs.optimizer(cls, lr=0.25, precise=is_precise, **hyper).step(w, torch.ones_like(w), state)
        plain.step({"w": torch.ones(2)})
        dtypes = {x.dtype for x in optree.tree_leaves(state[""]) if torch.is_tensor(x)}
        assert dtypes == {torch.float32 if is_precise else torch.bfloat16}
        same(w.float(), plain.params["w"])


def test_separate_16_bit_parameters_in_one_memory_are_refused():
    memory, opt = torch.ones(2, 2).bfloat16(), gs.optimizer(optim.SGD, lr=1)
    columns = nn.ParameterDict({"a": memory[:, 0], "b": memory[:, 1]})
    opt.step(columns, copy.deepcopy(dict(columns)), opt.init(columns))
    assert not memory.any()
    tied = nn.ParameterDict({"a": memory, "b": memory})
    with pytest.raises(gs.UsageError, match=r"'a' and 'b' share memory.*precise=False"):
        opt.step(tied, dict(tied), opt.init(tied))
