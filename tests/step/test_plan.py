"""What is remembered between calls, and what a call leaves behind."""

import collections
import functools
import itertools
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import gradsync as gs
from tests.reference import assert_exact, module_grads, randn, refused

NOTHING = gs.Microbatches([])


def test_a_transform_keeps_the_type_of_its_own_result():
    Pair, w = collections.namedtuple("Pair", "a b"), torch.ones(())
    steps = [gs.value_and_grad(lambda w, x, kind=kind: kind(a=w, b=w)) for kind in (dict, Pair)]
    for step in steps:
        step(w, 1)
    assert [type(step(w, NOTHING)[0]) for step in steps] == [dict, Pair]


def test_a_transform_that_is_rebuilt_behaves_as_one_that_is_kept(engine):
    def build(weight):
        return gs.value_and_grad(
            lambda w, x: [gs.tag(w, "t") * x, w], weights={0: weight}, stop={1: "t"}, engine=engine
        )

    build(1)(torch.ones(()), 1.0)
    with mock.patch("gradsync._step.arguments.call.make_plan", side_effect=AssertionError("new plan")):
        assert [build(weight)(torch.ones(()), 2.0)[1] for weight in (2, torch.tensor(3.0))] == [5, 7]
    assert build(4)(torch.ones(()), NOTHING) == ([0, 0], 0)


def test_a_function_that_returns_none_does_not_get_another_closures_names():
    def build(name):
        return gs.value_and_grad(lambda w, is_present: {name: w} if is_present else None)

    w = torch.ones(())
    assert [build("a")(w, is_present)[0] for is_present in (True, False)] == [{"a": 1}, {"a": 0}]
    assert build("b")(w, False)[0].tolist() == 0


def test_ranks_that_swap_two_transforms_of_one_shape_are_told(ranks):
    def work(world):
        steps, w = [gs.grad(lambda w: w.sin()), gs.grad(lambda w: w.cos())], torch.ones(())
        for step in steps * 4:
            step(w)
        with pytest.raises(gs.MismatchError, match="which function is called"):
            steps[world.rank](w)

    ranks(2, work)


def test_a_python_float_in_the_state_has_the_precision_of_the_parameters(ranks):
    def work(world):
        return gs.grad(lambda w, seen: (w, seen + 1), has_state=True)(randn(), 1e8)[1].item()

    assert ranks(2, work) == [1e8 + 1] * 2


def test_gradients_with_a_complex_leaf_can_be_saved(tmp_path):
    params = {"complex": torch.ones(2) * 1j, "real": torch.ones(2)}
    grads = gs.grad(lambda p: p["complex"].abs().sum() + p["real"].sum())(params)
    torch.save(grads, tmp_path / "grads.pt")
    assert_exact(torch.load(tmp_path / "grads.pt"), params)


@pytest.mark.parametrize("kind", [dict, collections.UserDict])
def test_a_tree_that_contains_itself(kind):
    tree = kind(w=torch.ones(()))
    tree["self"] = tree
    for call in (gs.grad(lambda p: p["w"]), gs.all_sum, gs.global_norm, gs.mask):
        with refused("contains itself"):
            call(tree)
    assert gs.grad(lambda w, batch: w * batch["w"])(torch.ones(()), tree) == 1


def test_the_stages_of_a_step_are_named_in_the_profiler():
    step = gs.value_and_jacobian(lambda w: {"a": w.sum(), "b": w.mean()})
    with torch.profiler.profile(acc_events=True) as profile:
        step(torch.ones(2))
    names = [event.name for event in profile.events() if event.name.startswith("gradsync")]
    assert names == [
        "gradsync forward: gs.value_and_jacobian",
        "gradsync backward: 'a'",
        "gradsync backward: 'b'",
        "gradsync all_reduce: gs.value_and_jacobian",
    ]
    with mock.patch("torch.profiler.record_function", side_effect=AssertionError("the profiler is off")):
        step(torch.ones(2))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("engine", ["auto", "autograd"])
def test_the_next_call_works_after_an_interrupt_at_any_line(engine):
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()).double(), randn(4, 3)
    params, apply = gs.functional(model)
    step = gs.grad(lambda p: gs.tag(apply(p, x), "y").sum(), engine=engine)
    model(x).sum().backward()
    expected, weight = module_grads(model), model[0].weight
    places = (str(Path(gs.__file__).parent), "contextlib.py", "_functorch", "grad_mode.py")
    step(params)

    @functools.cache
    def is_traced(file):
        return any(place in file for place in places)

    def interrupt_at(target):
        lines = itertools.count()

        def trace(frame, event, _):
            if event == "line" and next(lines) == target:
                raise KeyboardInterrupt
            return trace

        return lambda frame, *_: trace if is_traced(frame.f_code.co_filename) else None

    for line in itertools.count():
        sys.settrace(interrupt_at(line))
        try:
            step(params)
        except KeyboardInterrupt as error:
            kept = error  # A notebook keeps the traceback, and with it every unfinished generator.
        else:
            break
        finally:
            sys.settrace(None)
        assert model[0].weight is weight, line
        assert (torch.is_grad_enabled(), torch._C._is_multithreading_enabled()) == (True, True), line
        assert_exact(step(params), expected)
    assert line > 300
    assert kept
