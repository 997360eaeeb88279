"""`step.explain` and `gs.verify`."""

import pytest
import torch
from torch import nn

import gradsync as gs
from tests.reference import counting, randn, refused


def test_explain_tells_what_the_step_then_does(ranks, engine):
    def work(world):
        params = {
            "trunk": {"w": randn(3), "b": randn(3)},
            "score": randn(3),
            "head": randn(3),
            "idle": randn(2),
        }

        def fn(p):
            h = (p["trunk"]["w"] + p["trunk"]["b"] + torch.rand(3)).tanh()
            y = gs.tag(h * p["score"], "<a>") * h
            return {
                "one": y.sum(),
                "two": y @ p["head"],
                "head": gs.Mean(y @ p["head"], 2),
                "metric": y.max(),
            }

        options = {"weights": {"two": 0.5, "metric": 0}, "masks": {"head": gs.mask(params, only="head")}}
        step, generator = (
            gs.value_and_grad(fn, stop={"two": "<a>"}, engine=engine, **options),
            torch.get_rng_state(),
        )
        with counting() as ops:
            told = step.explain(params) if world.is_main else None
        assert not ops["allreduce_"]
        assert torch.equal(generator, torch.get_rng_state())
        with counting() as ops:
            step(params)
        return told, ops["bytes"]

    told, traffic = ranks(2, work)[0]
    trunk = ("trunk.b", "trunk.w")
    assert told.reached == {
        "head": ("head",),
        "metric": (),
        "one": ("score", *trunk),
        "two": ("head", *trunk),
    }
    assert (told.unreached, told.passes, told.wire_bytes) == (("idle",), 2, traffic)
    assert ["two", "plain", "0.5", "<a>", "-", "head,", "trunk.*"] in [
        line.split() for line in str(told).splitlines()
    ]
    assert "1 more as far as a stopped tag" in str(told)
    assert "&lt;a&gt;" in told._repr_html_()


@pytest.mark.parametrize(("count", "passes"), [(int, 1), (torch.tensor, 1), ("pieces", 4)])
def test_explain_counts_the_passes_of_a_step_that_does_not_sync(count, passes):
    seen = []

    def fn(w, rows):
        y = w * rows
        y.register_hook(seen.append)
        size = len(rows) if count == "pieces" else count(len(rows))
        return gs.Mean(y.sum(), size), gs.Mean(y[0], size - 1)

    step, rows = gs.grad(fn, sync=False), randn(4)
    args = randn(), gs.Microbatches.split(rows, 2) if count == "pieces" else rows
    step(*args)
    assert len(seen) == passes
    assert step.explain(*args).passes == passes


@pytest.mark.parametrize("count", [int, torch.tensor])
def test_explain_names_the_losses_that_this_batch_leaves_empty(count):
    def fn(w, n):
        return {"rare": gs.Mean(w.sum() * n, count(n)), "absent": w[0] if n else None, "plain": w[1]}

    step = gs.grad(fn)
    assert "may reach more in another: absent, rare\n" in repr(step.explain(randn(2), 0))
    assert "may reach more" not in repr(step.explain(randn(2), 3))
    assert "may reach more" not in repr(step.explain(randn(2), gs.Microbatches([3, 0])))


def test_verify_repairs_what_an_interrupt_leaves_behind():
    def fn(w, x):
        torch.set_grad_enabled(False)
        torch.autograd.forward_ad._set_fwd_grad_enabled(False).__enter__()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gs.verify(gs.grad(fn, engine="autograd"), randn(3), randn(4, 3))
    assert (torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()) == (True, True)


def test_explain_runs_no_collective_even_inside_the_loss(ranks):
    def work(world):
        step = gs.grad(lambda w: gs.all_gather(w).sum())
        return step.explain(torch.ones(2)).reached if world.is_main else None

    assert ranks(2, work)[0] == {"loss": ("",)}


def test_verify_names_the_likely_cause(ranks):
    x = randn(8, 3)

    def work(world):
        def verdict(layer, rows=8, reduce=torch.mean, transform=gs.value_and_grad, **options):
            model = gs.broadcast(nn.Sequential(nn.Linear(3, 3), layer).double())
            params, state, apply = gs.functional_with_state(model)

            def fn(p, state, x):
                y, state = apply(p, state, x)
                return reduce((y * x).sin()), state

            found = gs.verify(transform(fn, has_state=True, **options), params, state, x[:rows])
            assert bool(found) == (found.largest < 1e-12) == (not found.causes)
            assert "0.weight" in str(found)
            assert "0.weight" in found._repr_html_()
            return " ".join(found.causes)

        return {
            "": verdict(nn.Tanh()) + verdict(nn.Tanh(), 7, lambda y: gs.Mean(y.sum(), len(y))),
            "uneven (7 rows on 2 ranks)": verdict(nn.Tanh(), 7, transform=gs.value_and_jacobian),
            "BatchNorm": verdict(nn.BatchNorm1d(3)),
            "dropout": verdict(nn.Dropout()),
            "sync=False": verdict(nn.Tanh(), sync=False),
            "a sum": verdict(nn.Tanh(), reduce=torch.sum),
        }

    for causes in ranks(2, work):
        assert causes.pop("") == ""
        for words, text in causes.items():
            assert [other for other in causes if other in text] == [words]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_verify_allows_for_rounding(ranks, dtype):
    def work(world):
        params, apply = gs.functional(nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)))

        def fn(p, x):
            with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
                return apply(p, x).float().square().mean()

        return gs.verify(gs.grad(fn), params, torch.randn(64, 32))

    found = ranks(2, work)[0]
    assert found.ok
    assert found.largest > 0


def test_verify_names_each_leaf_by_its_path_and_its_row():
    def fn(p, x):
        return {"fit": (p["w"] * x).mean()}

    params, x = {"w": torch.ones(())}, torch.ones(2)
    assert gs.verify(gs.grad(fn), params, x).differences == {"w": 0}
    assert gs.verify(gs.value_and_jacobian(fn), params, x).differences == {"fit.w": 0}
    assert "(the gradient)" in str(gs.verify(gs.grad(lambda w, x: (w * x).mean()), params["w"], x))


def test_verify_needs_a_step():
    with refused("gs.verify(step, params, batch)"):
        gs.verify(lambda w, x: w, torch.ones(1), torch.ones(1))
