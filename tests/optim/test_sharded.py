"""On distributed leaves, optimizers and clipping give what they give one process."""

import copy
import math

import optree
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import optim
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close

import gradsync as gs
from tests.distributed_leaves import Traffic, every_mesh, gathered, mesh_of, placements, spread_out
from tests.optim.test_optimizer import CLASSES, STORED, Plain, same

SETTINGS = [(cls, {}) for cls in CLASSES] + [
    (optim.AdamW, {"fused": True, "amsgrad": True}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    (optim.SGD, {"momentum": 0.9, "fused": True}),
    (optim.RMSprop, {"momentum": 0.9, "centered": True, "foreach": True}),
]


def make_tree(cls=None):
    matrices = {
        "uneven": torch.randn(5, 30, dtype=torch.float64),
        "one row": torch.randn(1, 4),
        "one column": torch.randn(7, 1),
        "plain": torch.randn(3, 2),
    }
    others = {"scalar": torch.randn(()), "vector": torch.randn(2), "cube": torch.randn(6, 2, 3)}
    return matrices if cls is optim.Muon else matrices | others


def unfused(cls, hyper):
    """torch's fused SGD fails on a leaf whose first gradient comes late."""
    return hyper | {"fused": False} if cls is optim.SGD else hyper


@every_mesh
def test_every_class_gives_the_plain_result(ranks, shape):
    def on_rank(world):
        mesh = mesh_of(shape)
        for cls, hyper in SETTINGS:
            start = make_tree(cls)
            opt, plain = gs.optimizer(cls, lr=0.1, **hyper), Plain(cls, start, lr=0.1, **unfused(cls, hyper))
            params = spread_out(start, mesh)
            state, placed = opt.init(params), placements(params)
            for step, donate in enumerate([False, True, False, True]):
                grads = make_tree(cls) | ({} if step else {"uneven": None})
                given = (params, spread_out(grads, mesh), state)
                local = optree.tree_map(lambda x: x.to_local() if hasattr(x, "placements") else x, given)
                kept = copy.deepcopy(local)
                with Traffic() as traffic:
                    params, state = opt.step(*given, donate=donate, skip=torch.tensor(step == 2))
                assert not traffic.sent or cls in (optim.Muon, optim.Adafactor)
                if step != 2:
                    plain.step(grads)
                if donate:
                    same(local[0]["uneven"], params["uneven"].to_local())
                else:
                    same(local, kept)
            assert placements(params) == placed
            for path, entries in plain.result[1].items():
                for name, value in entries.items():
                    assert_close(gathered(state[path][name]), value)
                    if value.ndim and name not in ("row_var", "col_var"):
                        assert placements(state[path][name]) == placed[path]
            assert_close(gathered(params), plain.params)

    ranks(math.prod(shape), on_rank)


@every_mesh
def test_norms_clipping_and_finiteness(ranks, shape):
    def on_rank(world):
        mesh = mesh_of(shape)
        whole = make_tree() | {"half": torch.full((3,), 300.0).half(), "none": None}
        whole["complex"] = torch.randn(5, dtype=torch.complex64)
        tree, results = spread_out(whole, mesh), []
        for call in (gs.global_norm, lambda tree: gs.clip_by_global_norm(tree, 100), gs.all_finite):
            with Traffic() as traffic:
                result = call(tree)
            assert traffic.is_one_small_all_reduce() or (world.size == 1 and not traffic.sent)
            results.append(gathered(result))
            assert_close(results[-1], call(whole), rtol=1e-6, atol=0)
        assert placements(gs.clip_by_global_norm(tree, 1)) == placements(tree)
        for path in ("uneven", "one row", "scalar", "plain"):
            poisoned = copy.deepcopy(whole)
            poisoned[path].view(-1)[-1] = math.nan
            assert not gs.all_finite(spread_out(poisoned, mesh))
            assert gs.global_norm(spread_out(poisoned, mesh)).isnan()

        leaf = tree["uneven"].requires_grad_()
        (slope,) = torch.autograd.grad(gs.global_norm(leaf), leaf)
        assert_close(gathered(slope), whole["uneven"] / whole["uneven"].norm())
        return results

    results = ranks(math.prod(shape), on_rank)
    same(results, [results[0]] * len(results))


RESUMED = [(optim.AdamW, {"fused": True}), (optim.Adafactor, {}), (optim.NAdam, {}), SETTINGS[-3]]


def train(world, shape, folder, steps, load=False, save=False):
    """The leaf `vector` gets its first gradient after the checkpoint."""
    mesh, results = mesh_of(shape), []
    for number, (cls, hyper) in enumerate(RESUMED):
        torch.manual_seed(100 + load)
        opt, params = gs.optimizer(cls, lr=0.1, **hyper), spread_out(make_tree(), mesh)
        run = {"params": params, "opt_state": opt.init(params)}
        if load:
            dcp.load(run, checkpoint_id=folder / str(number))
        for step in steps:
            torch.manual_seed(step)
            grads = spread_out(make_tree() | ({"vector": None} if step < 3 else {}), mesh)
            run["params"], run["opt_state"] = opt.step(run["params"], grads, run["opt_state"])
        if save:
            dcp.save(run, checkpoint_id=folder / str(number))
        results.append(gathered(run))
    return results


def test_a_checkpoint_resumes_bit_for_bit_and_on_other_ranks(ranks, tmp_path):
    expected = ranks(2, train, (2,), tmp_path, range(4))[0]
    ranks(2, train, (2,), tmp_path, range(2), False, True)
    same(ranks(2, train, (2,), tmp_path, range(2, 4), True)[0], expected)
    for shape in [(3,), (2, 2)]:
        assert_close(ranks(math.prod(shape), train, shape, tmp_path, range(2, 4), True)[0], expected)


def test_a_state_stored_by_the_first_release_is_distributed_and_continues(ranks):
    def on_rank(world):
        opt, grads = gs.optimizer(optim.AdamW, lr=0.1), {"layer": [torch.full((3,), 0.5)]}
        params, state = torch.load(STORED, weights_only=True)
        distributed = spread_out((params, grads, state), mesh_of((2,)))
        assert_close(gathered(opt.step(*distributed)), opt.step(params, grads, state))

    ranks(2, on_rank)


def test_training_on_the_librarys_own_shards_equals_one_process(ranks):
    """The run is distributed after its first step, state and all."""

    def losses(params, batch):
        hidden = torch.tanh(batch @ params["w"]) * params["scale"]
        return {
            name: gs.Mean((hidden @ params["head"] - y).square().sum(), len(batch))
            for name, y in [("a", 1), ("b", -2)]
        }

    def run(world=None):
        torch.manual_seed(0)
        shapes, results = {"w": (5, 2), "head": (2, 1), "scale": (1, 1)}, []
        for cls in (optim.AdamW, optim.Adafactor, optim.Muon, optim.ASGD):
            params = {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
            opt, rule, batch = gs.optimizer(cls, lr=0.1), gs.rules.DBMTL(), torch.randn(7, 5).double()
            opt_state, rule_state = opt.init(params), rule.init(["a", "b"])
            for step in range(3):
                if world and step == 1:
                    params, opt_state, rule_state = gs.distribute((params, opt_state, rule_state))
                values, jac = gs.value_and_jacobian(losses)(params, gs.shard(batch))
                grads, rule_state = rule.step(jac, values, rule_state)
                grads = gs.clip_by_global_norm(grads, 0.5)
                params, opt_state = opt.step(
                    params, grads, opt_state, skip=~gs.all_finite(grads), donate=True
                )
            results.append((gs.replicate((params, opt_state, rule_state)), gs.replicate(jac).gram()))
        return results

    assert_close(ranks(3, run), [run()] * 3)


@pytest.mark.parametrize("cls", [optim.Muon, optim.Adafactor])
def test_ranks_that_gather_different_leaves_of_one_shape_are_told(ranks, cls):
    def on_rank(world):
        opt, params = gs.optimizer(cls), gs.distribute({"a": torch.ones(4, 2), "b": torch.zeros(4, 2)})
        with pytest.raises(gs.MismatchError, match=r"'a\.grad'"):
            opt.step(params, params | {"ab"[world.rank]: None}, opt.init(params))

    ranks(2, on_rank)


def test_what_would_go_wrong_is_told(ranks):
    def on_rank(world):
        mesh, opt, whole = mesh_of((2,)), gs.optimizer(optim.Adam), {"w": torch.ones(3, 2)}
        params, grown = spread_out((whole, {"w": torch.ones(4, 2)}), mesh)
        by_column = {"w": distribute_tensor(whole["w"], mesh, [Shard(1)])}
        for call, words in [
            (lambda: opt.step(params, whole, opt.init(params)), "'w' and its gradient are not distributed"),
            (lambda: opt.step(whole, params, opt.init(whole)), "'w' and its gradient are not distributed"),
            (lambda: opt.step(params, params, opt.init(whole)), "its optimizer state are not"),
            (lambda: opt.step(whole, whole, opt.init(params)), "state of 'w' is distributed"),
            (lambda: opt.step(grown, grown, opt.init(params)), r"'w' has shape \[4, 2\]"),
            (lambda: opt.step(by_column, by_column, opt.init(params)), "'w' is a DTensor placed as"),
            (lambda: gs.global_norm(by_column), "'w' in the tree is a DTensor placed as"),
            (lambda: gs.clip_by_global_norm(grown["w"].requires_grad_(), 1), "Detach the tree"),
        ]:
            with pytest.raises(gs.UsageError, match=words):
                call()

    ranks(2, on_rank)
