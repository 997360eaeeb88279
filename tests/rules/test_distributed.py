"""The contract of the Jacobian, the rules and the plots, over distributed leaves."""

import copy
import functools
import math

import optree
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.testing import assert_close

import gradsync as gs
from tests.distributed_leaves import Traffic, every_mesh, gathered, mesh_of, placements, spread_out
from tests.rules.common import FUNCTIONS, RULES, STATEFUL, advance


def make_rows():
    def tree():
        return {
            "uneven": torch.randn(5, 30, dtype=torch.float64),
            "one row": torch.randn(1, 4),
            "scalar": torch.randn(()),
            "half": torch.randn(7).bfloat16(),
            "complex": torch.randn(3, dtype=torch.complex64),
            "plain": torch.randn(3, 2),
            "nobody's": None,
        }

    return {"a": tree(), "b": tree() | {"half": None}, "c": tree()}


def jacobians(rows, mesh):
    return gs.Jacobian.from_grads(spread_out(rows, mesh)), gs.Jacobian.from_grads(rows)


def cases():
    """The rows and the `shared` mask of each clause of the contract."""
    rows = make_rows()
    yield rows, None
    yield rows, gs.mask(rows["a"], without=["one row", "plain"]) | {"uneven": torch.rand(5, 1) < 0.7}
    yield rows | {"b": optree.tree_map(torch.zeros_like, rows["b"])}, None
    yield optree.tree_map(torch.zeros_like, rows), None
    yield {"a": rows["a"]}, None
    poisoned = copy.deepcopy(rows)
    poisoned["c"]["uneven"][0, 0] = math.inf  # Only the first rank holds this.
    yield poisoned, None


@every_mesh
def test_every_rule_gives_the_plain_result(ranks, shape):
    def on_rank(world):
        mesh, results = mesh_of(shape), []
        for rows, shared in cases():
            jac, plain = jacobians(rows, mesh)
            kept = gathered(jac["a"])
            for name, rule in RULES.items():
                with Traffic() as traffic:
                    result = rule(jac, shared=shared)
                if name in FUNCTIONS and name != "graddrop" and world.size > 1:
                    assert traffic.is_one_small_all_reduce()
                assert placements(result) == placements(jac["a"])
                results.append(gathered(result))
                assert_close(results[-1], rule(plain, shared=shared), equal_nan=True, rtol=1e-5, atol=1e-6)
            assert_close(gathered(jac["a"]), kept, rtol=0, atol=0)
        return results

    results = ranks(math.prod(shape), on_rank)
    assert_close(results, [results[0]] * len(results), equal_nan=True, rtol=0, atol=0)


def test_a_rules_state_is_distributed_too_and_a_plain_one_can_be(ranks):
    def on_rank(world):
        mesh = mesh_of((3,))
        (first, plain_first), (second, plain_second) = (jacobians(make_rows(), mesh) for _ in range(2))
        for name, key in [("DBMTL", "averages"), ("MConFIG", "momenta")]:
            rule = STATEFUL[name]
            state, plain_state = (advance(rule, jac, rule.init(jac.names))[1] for jac in (first, plain_first))
            assert placements(state[key]["a"]["uneven"]) == placements(first["a"]["uneven"])
            expected = advance(rule, plain_second, plain_state)
            assert_close(gathered(advance(rule, second, state)), expected)
            assert_close(gathered(advance(rule, second, spread_out(plain_state, mesh))), expected)
            with pytest.raises(gs.UsageError, match=r"through `gs\.distribute`"):
                advance(rule, second, plain_state)

    ranks(3, on_rank)


@pytest.mark.parametrize("name", [*STATEFUL, "FAMO", "DWA"])
def test_a_checkpoint_restores_a_rules_whole_state_or_the_next_step_refuses(ranks, tmp_path, name):
    def on_rank(world):
        rule, jac = getattr(gs.rules, name)(), jacobians(make_rows(), mesh_of((2,)))[0]

        def step(state, number):
            values = {"a": 1 / number, "b": 2.0, "c": 3.0 + number}
            if name in ("FAMO", "DWA"):
                return rule.step(values, state)
            return rule.step(jac, state) if name in ("GradVac", "MConFIG") else rule.step(jac, values, state)

        def loaded_into(state):
            run = {"rule": state}
            dcp.load(run, checkpoint_id=tmp_path)
            return run["rule"]

        state, fresh = rule.init(jac.names), rule.init(jac.names)
        for number in (1, 2, 3):
            state = step(state, number)[1]
        dcp.save({"rule": state}, checkpoint_id=tmp_path)
        if name in ("DBMTL", "MConFIG"):
            with pytest.raises(gs.UsageError, match="3 steps for 'a', but holds no tensor"):
                step(loaded_into(rule.init(jac.names)), 4)
            fresh = step(fresh, 9)[1]
        else:
            state = gs.distribute(state)  # A state of plain numbers may go along with the parameters.
        assert_close(gathered(step(loaded_into(fresh), 4)), gathered(step(state, 4)), rtol=0, atol=0)

    ranks(2, on_rank)


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=str)
def test_the_jacobian_and_the_plots(ranks, shape):
    def on_rank(world):
        from matplotlib.figure import Figure

        mesh, rows = mesh_of(shape), make_rows()
        jac, plain = jacobians(rows, mesh)
        assert_close((jac.gram(), jac.cosines()), (plain.gram(), plain.cosines()))
        assert repr(jac) == repr(plain)
        assert_close(gathered(jac.combine({"a": torch.tensor(2.0)})), plain.combine({"a": torch.tensor(2.0)}))
        assert_close(gs.global_norm(jac), gs.global_norm(plain))
        assert jac["a"]["uneven"].to_local().shape[0] <= math.ceil(5 / shape[-1])
        whole = optree.tree_map(gathered, jac, namespace="torch")
        assert_close((whole.gram(), whole["b"]), (plain.gram(), plain["b"]))

        mask = gs.mask(rows["a"]) | {"uneven": torch.rand(5, 30) < 0.5}
        assert_close(
            gathered(gs.rules.upgrad(jac, shared=spread_out(mask, mesh))), gs.rules.upgrad(plain, shared=mask)
        )

        def drawn(jac):
            bars, image, curves = Figure().subplots(3)
            return (
                [bar.get_width() for bar in gs.plot.layer_norms(jac, ax=bars).patches],
                gs.plot.cosines(jac, ax=image).images[0].get_array().tolist(),
                [list(line.get_ydata()) for line in gs.plot.conflict([jac], ax=curves).lines],
            )

        assert_close(drawn(jac), drawn(plain), rtol=1e-6, atol=1e-9, check_dtype=False)
        with pytest.raises(gs.UsageError, match="disagree on 'uneven'"):
            gs.Jacobian.from_grads({"a": jac["a"], "c": rows["c"]})

    ranks(math.prod(shape), on_rank)


@pytest.mark.filterwarnings("ignore:torch.distributed is .*single process")
@pytest.mark.parametrize("name", ["DBMTL", "MConFIG"])
def test_a_leaf_that_only_some_steps_reach_is_not_lost_on_a_resume(tmp_path, name):
    rule = getattr(gs.rules, name)()

    def step(state, reached):
        jac = gs.Jacobian.from_grads({"a": {key: torch.ones(2) if key in reached else None for key in "xyz"}})
        return rule.step(jac, *([{"a": 1.0}] if name == "DBMTL" else []), state)

    def after(*steps):
        return functools.reduce(lambda state, reached: step(state, reached)[1], steps, rule.init(["a"]))

    gs.save(tmp_path / "ours", after("x", "y"))
    assert_close(step(gs.load(tmp_path / "ours", after()), "x"), step(after("x", "y"), "x"), rtol=0, atol=0)
    dcp.save(after("x", "y"), checkpoint_id=tmp_path / "torchs")
    dcp.load(state := after("x"), checkpoint_id=tmp_path / "torchs")
    with pytest.raises(gs.UsageError, match="too few tensors"):
        step(state, "x")
