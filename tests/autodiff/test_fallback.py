"""`engine="auto"`: what torch.func refuses runs under plain autograd, as if it had run only once."""

import concurrent.futures
import gc
import queue
import random
import sys
import types
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

import gradsync as gs
from gradsync._autodiff.refusals import advising
from tests.modules.test_functional import moved
from tests.reference import assert_exact, counting, module_grads, plain_grad, randn, refused


def needs_autograd(x):
    """`x`, by a way that torch.func refuses."""
    return x * torch.ones((), dtype=x.dtype).requires_grad_()


def retained(w):
    h = w.sin()
    h.retain_grad()
    return h.sum()


def packed(w):
    rows = nn.utils.rnn.pack_padded_sequence(w.reshape(3, 2, 1), [3, 2])
    return nn.utils.rnn.pad_packed_sequence(rows)[0].square().sum()


def on_a_thread(w):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.sin, w).result().sum() + w.sum()


def swallowing(w):
    try:
        return (w * w.data).sum()
    except RuntimeError:
        return w.sum()


OUTSIDE = torch.ones(6, dtype=torch.float64, requires_grad=True)


def by_an_outside_tensor(w):
    [slope] = torch.autograd.grad(
        (w * OUTSIDE).sin().sum(), OUTSIDE, create_graph=True, materialize_grads=True
    )
    return slope.square().sum()


def ctc(w):
    return F.ctc_loss(w.reshape(3, 1, 2).log_softmax(2), torch.ones(1, 1, dtype=torch.long), [3], [1])


@pytest.mark.parametrize("fn", [retained, packed, ctc, on_a_thread, swallowing, by_an_outside_tensor])
def test_the_default_gives_plain_autograds_gradient(fn):
    params, step = {"w": randn(6)}, gs.grad(fn)
    for _ in range(2):
        assert_exact(step(params["w"]), plain_grad(lambda p: fn(p["w"]), params)["w"])


def test_the_choice_is_remembered_and_explained(capsys):
    def fn(w):
        print("run")
        return needs_autograd(w)

    for _ in range(3):
        gs.grad(fn)(torch.ones(()))
    assert capsys.readouterr().out.split() == ["run"] * 4
    assert "autograd, since torch.func refuses `requires_grad_()`" in str(gs.grad(fn).explain(torch.ones(())))
    assert "Engine: func" in str(gs.grad(lambda w: w.sin()).explain(torch.ones(())))


@pytest.mark.parametrize("first_refusal", [0, 3])
def test_random_numbers_and_the_batch_are_those_of_one_run(first_refusal):
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * self.calls

    def run(engine):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        model = Counting(3, 3).double()
        params, apply = gs.functional(model)

        def loss(p, batch, box, is_refused):
            box.items.append(1)
            noise = random.random() + np.random.rand() + len(box.items)
            y = F.dropout(apply(p, batch.pop("x"))) * noise
            return (needs_autograd(y) if is_refused else y).sum()

        step, box = gs.grad(loss, engine=engine), types.SimpleNamespace(items=[])
        grads = [step(params, {"x": randn(4, 3)}, box, n >= first_refusal) for n in range(5)]
        return grads, torch.rand(1), model.calls

    assert_exact(run("auto"), run("autograd"))


def test_what_the_first_run_left_in_closures_and_modules_is_undone():
    class Experts(nn.Linear):
        def forward(self, x):
            self.side_losses.append(self.weight.square().sum())
            return super().forward(x)

    model, count, generator = Experts(3, 1).double(), 0, torch.Generator().manual_seed(3)
    model.side_losses, total = [], torch.zeros(2)
    params, apply = gs.functional(model)

    def loss(p):
        nonlocal count
        count += 1
        y = apply(p, torch.randn(3, dtype=torch.float64, generator=generator)).sum()
        torch._foreach_add_([total], 1)
        return needs_autograd(y) + sum(model.side_losses)

    assert_exact(gs.grad(loss)(params)["weight"], randn(3, seed=3) + 2 * params["weight"])
    assert (count, total.tolist()) == (1, [1, 1])


def test_a_function_that_cannot_be_undone_runs_once():
    batches, pending = iter([1.0, 2.0]), queue.SimpleQueue()
    assert gs.grad(lambda w: needs_autograd(w * next(batches)))(torch.ones(())) == 1
    pending.put(3.0), pending.put(4.0)
    assert gs.grad(lambda w: needs_autograd(w * pending.get()))(torch.ones(())) == 3

    kept = []
    step = gs.grad(lambda w, late: (kept.append(2 * w), needs_autograd(w) if late else w)[1])
    assert [step(torch.ones(()), late) for late in (False, True)] == [1, 1]
    assert len(kept) == 2
    assert "since fn changes a list" in str(step.explain(torch.ones(()), False))


@pytest.mark.parametrize("effect", ["list", "foreach", "random"])
def test_a_late_refusal_after_a_late_effect_is_an_error(effect):
    kept, total = [], torch.zeros(())

    def fn(w, is_late):
        if is_late and effect == "list":
            kept.append(1)
        elif is_late:
            torch._foreach_add_([total], 1) if effect == "foreach" else random.random()
        return needs_autograd(w) if is_late else w

    step = gs.grad(
        fn, weights={"loss": 1}, unused={"list": None, "foreach": "none", "random": "zeros"}[effect]
    )
    step(torch.ones(()), False)
    with refused("cannot be run again", 'engine="autograd"'):
        step(torch.ones(()), True)


def test_the_users_own_error_passes_and_a_failure_is_not_remembered():
    def fn(w, size):
        if not size:
            raise RuntimeError("bad batch")
        return w @ torch.ones(size)

    step = gs.grad(fn)
    with pytest.raises(RuntimeError, match="bad batch"):
        step(torch.ones(2), 0)
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        step(torch.ones(2), 3)
    assert "Engine: func" in str(step.explain(torch.ones(2), 2))


def test_a_worker_that_already_runs_gets_its_gradient():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        step = gs.grad(lambda w: w.sum() + pool.submit(lambda: (w * 2).sum()).result())
        hidden = types.ModuleType("hidden")  # No search looks into a Python module.
        hidden.pool = pool
        unseen = gs.grad(lambda w: w.sum() + hidden.pool.submit(torch.sum, w * 2).result())
        assert [each(torch.ones(())) for each in (step, step, unseen, unseen)] == [3] * 4


@pytest.mark.parametrize("inner", ["auto", "autograd"])
def test_enclosing_transforms_follow(inner):
    slope = gs.grad(lambda w: needs_autograd(w) ** 3, sync=False, engine=inner)
    assert gs.grad(slope)(torch.tensor(2.0)) == 12
    with refused('engine="autograd"'):
        gs.grad(slope, engine="func")(torch.tensor(2.0))


def test_one_rank_falls_back_alone_and_sends_nothing_twice(ranks):
    x, w = randn(4, 3), randn(3)

    def work(world):
        def loss(w):
            h = gs.shard(x) @ w
            centred = h - gs.all_mean(h.mean())
            return (needs_autograd(centred) if world.rank else centred).pow(4).mean()

        with counting() as counts:
            grad = gs.grad(loss)(w)
        return grad, counts["allreduce_"]

    (first, sent), (second, also_sent) = ranks(2, work)
    expected = plain_grad(lambda p: (x @ p["w"] - (x @ p["w"]).mean()).pow(4).mean(), {"w": w})["w"]
    assert_exact([first, second], [expected, expected])
    assert sent == also_sent


def test_torchs_own_collectives_are_sent_once_even_on_a_later_step(ranks):
    def work(world):
        def loss(w, is_late):
            count = torch.ones(()) + world.rank
            if is_late:
                dist.all_reduce(count)
            return (needs_autograd(w) if is_late and world.rank else w) * count

        step = gs.grad(loss)
        return [step(torch.ones(()), is_late).item() for is_late in (False, False, True, True)]

    assert ranks(2, work) == [[1.5, 1.5, 3, 3]] * 2


def test_gradsyncs_other_collectives_are_sent_once(ranks):
    def work(world):
        def loss(w):
            gs.check_replicas(len(gs.all_gather(["text"])))
            scaled = w * gs.broadcast(torch.tensor(2.0 + world.rank))
            return needs_autograd(scaled) if world.rank else scaled

        return [gs.grad(loss)(torch.ones(())).item() for _ in range(2)]

    assert ranks(2, work) == [[2, 2]] * 2


def test_apply_on_a_thread_that_was_already_running():
    model, x = nn.Linear(3, 1).double(), randn(3)
    params, apply = gs.functional(model)
    params, twin = moved(model, params)
    twin(x).backward()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()

        def loss(p):
            return pool.submit(apply, p, x).result().sum()

        assert_exact(gs.grad(loss)(params), module_grads(twin))
        with refused("worker thread"):
            gs.grad(loss, engine="func")(params)


def test_a_tag_on_a_worker_thread_is_an_error(engine):
    def loss(w):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return gs.tag(w, "t") * w * pool.submit(gs.tag, w, "t").result()

    with refused("'t'", "worker thread"):
        gs.grad(loss, stop={"loss": "t"}, engine=engine)(torch.ones(()))


def test_evaluating_an_input_gradient_names_the_fix():
    def force(w):
        x = torch.ones(2, requires_grad=True)
        return torch.autograd.grad((w * x).sum(), x)[0].sum()

    with refused("gs.evaluate", "torch.enable_grad()"):
        gs.evaluate(force)(torch.ones(2))
    assert gs.evaluate(torch.enable_grad()(force))(torch.ones(2)) == 2


def test_a_derivative_inside_torchs_checkpoint_stays_on_this_thread(monkeypatch):
    """On an accelerator, autograd moves a pass to another thread unless told not to. This stands in."""
    grad = torch.autograd.grad

    def threaded(*args, **kwargs):
        if not torch.autograd.is_multithreading_enabled():
            return grad(*args, **kwargs)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(grad, *args, **kwargs).result()

    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)).double(), randn(4, 3)
    params, apply = gs.functional(model)
    params, twin = moved(model, params)

    def penalty(m):
        slope = torch.utils.checkpoint.checkpoint(gs.penalties.input_grad, m, x, use_reentrant=False)
        return slope.square().sum()

    gs.penalties.input_grad(twin, x).square().sum().backward()
    monkeypatch.setattr(torch.autograd, "grad", threaded)
    assert_exact(gs.grad(lambda p: apply.call(p, penalty))(params), module_grads(twin))


def test_the_advice_for_cudnn_matches_torchs_words():
    said = (
        "the derivative for '_cudnn_rnn_backward' is not implemented. Double backwards is not supported for "
        "CuDNN RNNs due to limitations in the CuDNN API."
    )
    with refused("cudnn.flags(enabled=False)"), advising():
        raise NotImplementedError(said)


@pytest.mark.parametrize("refuse", [needs_autograd, lambda x: x + x.data])
def test_the_refused_runs_activations_are_freed_before_the_second_run(refuse):
    seen = queue.SimpleQueue()

    def loss(w):
        assert seen.empty() or seen.get()() is None
        hidden = w.exp()
        seen.put(weakref.ref(torch.func.debug_unwrap(hidden).untyped_storage()))
        return refuse(hidden.sin()).sum()

    gc.disable()
    try:
        gs.grad(loss)(torch.ones(3))
    finally:
        gc.enable()
    assert seen.qsize() == 1


def test_the_users_own_objects_are_rolled_back():
    class Schedule:
        steps = 0

        def advance(self):
            self.steps += 1
            return self.steps

    schedule = Schedule()
    assert gs.grad(lambda w: needs_autograd(w * schedule.advance()))(torch.ones(())) == 1


def test_after_a_fallback_a_direct_call_is_still_an_error_on_every_call():
    model, x = nn.Linear(1, 1), torch.ones(1)
    params, apply = gs.functional(model)
    step = gs.grad(lambda p, is_direct: needs_autograd(model(x) if is_direct else apply(p, x)))
    for _ in range(3):
        step(params, False)
    with refused("'weight'", "directly"):
        step(params, True)


def test_an_iterator_on_an_object_is_read_once():
    class Trainer:
        def __init__(self):
            self.batches = iter([1.0, 2.0])

        def given(self, w, x):
            return needs_autograd(w * x)

        def fetching(self, w):
            return needs_autograd(w * next(self.batches))

    assert gs.grad(Trainer().given)(torch.ones(()), 3.0) == 3
    assert gs.grad(Trainer().fetching)(torch.ones(())) == 1


def test_ordinary_modules_stay_with_torch_func():
    model = nn.ModuleList([nn.LSTM(3, 3), nn.TransformerEncoderLayer(3, 1, 4), nn.BatchNorm1d(3)])
    params, state, apply = gs.functional_with_state(model)

    def loss(params, state, x):
        return apply.call(params, state, lambda m: m[2](gs.checkpoint(m[1], m[0](x)[0])).square().sum())

    step = gs.grad(loss, has_state=True)
    for _ in range(2):
        _, state = step(params, state, torch.randn(4, 3))
    assert "Engine: func" in str(step.explain(params, state, torch.randn(4, 3)))


@pytest.mark.parametrize("call", ["data.next_batch()", "next_batch()"])
def test_an_iterator_in_another_file_of_the_users_is_read_once(tmp_path, monkeypatch, call):
    (tmp_path / "data.py").write_text("batches = iter([1.0, 2.0])\ndef next_batch(): return next(batches)")
    data = types.ModuleType("data")
    data.__file__ = str(tmp_path / "data.py")
    exec((tmp_path / "data.py").read_text(), vars(data))
    monkeypatch.setitem(sys.modules, "data", data)
    names = {"__name__": "train", "data": data, "next_batch": data.next_batch, "refuse": needs_autograd}
    assert gs.grad(eval(f"lambda w: refuse(w * {call})", names))(torch.ones(())) == 1


def test_a_counter_on_a_class_advances_once():
    class Counter:
        calls = 0

        @classmethod
        def advance(cls):
            cls.calls += 1
            return cls.calls

    assert gs.grad(lambda w: needs_autograd(w * Counter.advance()))(torch.ones(())) == Counter.calls == 1
