"""`compile=True` gives the eager result, freezes nothing, and recompiles only when it must."""

import collections
import threading
from unittest import mock

import pytest
import torch
from torch import nn

import gradsync as gs
from gradsync._step.compiled import program as compiled
from tests.reference import assert_exact, assert_same_bits, forget_plans, plain_grad, randn, refused
from tests.values.test_mean import NESTS, changed_later

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


def assert_as_eager(fn, *args, transform=gs.value_and_grad, **options):
    results = [transform(fn, compile=flag, **options)(*args) for flag in (True, False)]
    if transform is gs.value_and_jacobian:
        results = [(value, {name: jac[name] for name in jac.names}) for value, jac in results]
    assert_exact(*results)


def heads(p, x):
    h = (x @ p["trunk"]).tanh()
    y = gs.tag(h.softmax(1), "a") * h
    positive = x[:, 0] > 0
    return {
        "one": (y @ p["one"]).sin().mean(),
        "two": gs.Mean({"a": (y @ p["two"] * positive).sum(), "b": None}, positive.sum()),
        "three": gs.Mean.of(y.square().mean(), len(x)),
        "metric": (-h.abs()).sqrt().nansum(),
        "absent": None,
    }


@pytest.fixture
def params():
    return {"trunk": randn(4, 3).t(), "one": randn(4), "two": randn(4), "idle": randn(2)}


@pytest.mark.parametrize("transform", [gs.value_and_grad, gs.value_and_jacobian])
@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("masked", [True, False])
def test_every_option(graphs, params, transform, sync, masked):
    mask = {"trunk": torch.rand(4) > 0.5, "one": 0.5, "two": False, "idle": True}
    options = {"weights": {"metric": 0, "two": torch.tensor(3.0)}, "stop": {"one": "a"}, "loss_scale": 8}
    options |= {"masks": {"one": mask, "three": gs.mask(params, only="trunk")} if masked else None}
    batch = gs.Microbatches.split(randn(6, 3), 3)
    assert_as_eager(heads, params, batch, transform=transform, sync=sync, unused="none", **options)
    assert len(graphs) == 1


@pytest.mark.parametrize("nest", NESTS.values(), ids=NESTS)
def test_a_total_that_changes_after_it_went_into_a_mean(graphs, nest):
    for is_total in (True, False):
        assert gs.grad(changed_later(is_total, nest), compile=True)(torch.tensor(1.0)) == 1


def test_a_stop_within_one_pass(graphs, params):
    def fn(p, x):
        losses = heads(p, x)
        return losses["one"], losses["three"].total

    assert_as_eager(fn, params, randn(6, 3), stop={1: "a"})


def test_new_weights_scales_masks_and_closures_do_not_recompile(graphs, params):
    x = randn(6, 3)
    for weights, scale in [({}, None), ({"one": 2}, 4.0), ({"two.a": torch.tensor(0.1)}, gs.LossScale())]:
        masks = {"one": {**gs.mask(params), "trunk": torch.rand(4)}}
        assert_as_eager(
            lambda p, x: heads(p, x),
            params,
            x,
            weights={"metric": 0, **weights},
            loss_scale=scale,
            masks=masks,
        )
    assert len(graphs) == 1


def test_a_weight_that_becomes_zero_makes_a_metric(graphs):
    for weight in (1, 0, 1):
        grad = gs.grad(lambda w: (w, w.sqrt()), weights=[1, weight], compile=True)(-torch.ones(()))
        assert bool(grad.isnan()) == bool(weight)
    assert len(graphs) == 2


def test_batch_sizes_settle(graphs, params):
    for rows in (6, 7, 9, 20, 1, 33, 2):
        assert_as_eager(heads, params, randn(rows, 3), weights={"metric": 0})
    assert len(graphs) <= 3


RATE = 1.0


def test_nothing_is_frozen(graphs, monkeypatch):
    settings, w = {"power": 2, "target": randn(3), "extra": False}, randn(3)

    def fn(w, shift):
        loss = (w * RATE - settings["target"] + shift).pow(settings["power"]).sum()
        return {"fit": loss, **({"extra": w.sum()} if settings["extra"] else {})}

    changes = [
        lambda: None,
        lambda: settings["target"].add_(1),
        lambda: settings.update(target=randn(3)),
        lambda: settings.update(power=4),
        lambda: settings.update(extra=True),
        lambda: monkeypatch.setitem(globals(), "RATE", 0.5),
    ]
    for change in changes:
        change()
        assert_as_eager(fn, w, 0.25)
    for step in range(40):
        assert_as_eager(fn, w, step / 7)
    assert len(graphs) < 10


def test_modules_with_state_modes_and_a_penalty(graphs):
    spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4))
    model = nn.Sequential(spectral, nn.BatchNorm1d(4), nn.Tanh(), nn.utils.spectral_norm(nn.Linear(4, 1)))
    params, state, apply = gs.functional_with_state(model.double())
    params = {name: x + 0.1 * torch.randn_like(x) for name, x in params.items()}

    def fn(p, state, x):
        score, state = apply(p, state, x)
        penalty, state = gs.penalties.wgan_gp(lambda x: apply(p, state, x), x, x * 2, mix=0.3, has_aux=True)
        return {"score": score.sin().mean(), "penalty": penalty}, state, score

    for training in (True, False, True):
        model.train(training)
        assert_as_eager(fn, params, state, randn(5, 3), has_state=True, has_aux=True)
    assert len(graphs) == 2
    assert isinstance(model[1].weight, nn.Parameter)


def test_eager_errors_survive_a_change_of_mode(graphs):
    model = nn.BatchNorm1d(3).eval()
    params, apply = gs.functional(model)
    step = gs.grad(lambda p, x: apply(p, x).sum(), compile=True)
    step(params, torch.randn(4, 3))
    model.train()
    with refused("writes the buffer"):
        step(params, torch.randn(4, 3))
    with refused("'weight'", "directly"):
        gs.grad(lambda p: model.weight.sum() + p["bias"].sum(), compile=True)(params)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return 30 * ctx.saved_tensors[0] ** 2 * grad  # Not the true one, so that ignoring it shows.


def test_a_custom_backward_and_a_checkpoint(graphs):
    assert_as_eager(lambda w: gs.checkpoint(torch.sin, Cube.apply(w)).sum(), randn(3))


@pytest.mark.parametrize(
    "critic",
    [
        lambda w, x: Cube.apply(x * w),
        lambda w, x: Cube.apply(x) * w,
        lambda w, x: Cube.apply(w * 2) * x,
        lambda w, x: gs.checkpoint(Cube.apply, x) * w,
    ],
)
def test_a_penalty_with_a_custom_backward_is_refused(graphs, critic):
    step = gs.grad(lambda w, x: gs.penalties.r1(lambda x: critic(w, x), x), compile=True)
    with refused("autograd.Function", "compile=False"):
        step(randn(3), randn(2, 3))


@pytest.mark.parametrize("unused", ["zeros", "none"])
@pytest.mark.parametrize("with_score", [False, True])
def test_a_penalty_on_a_piecewise_linear_critic(graphs, unused, with_score):
    layers = nn.Conv2d(1, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(2, 2, 1), nn.Tanh(), nn.AvgPool2d(2)
    params, apply = gs.functional(
        nn.Sequential(*layers, nn.Flatten(), nn.Linear(2, 3), nn.LeakyReLU(), nn.Linear(3, 1)).double()
    )

    def loss(p, x):
        slope, score = gs.penalties.input_grad(lambda x: (apply(p, x),) * 2, x, has_aux=True)
        return slope.square().sum() + (score.square().sum() if with_score else 0)

    assert_as_eager(loss, params, randn(5, 1, 4, 4), unused=unused)


def test_the_zeros_of_such_a_penalty_cost_no_product(graphs):
    params, apply = gs.functional(nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 1)).double())
    products = {}
    for unused in ("zeros", "none"):
        step = gs.grad(lambda p, x: gs.penalties.r1(lambda x: apply(p, x), x), compile=True, unused=unused)
        step(params, randn(4, 3))
        with torch.profiler.profile(acc_events=True) as profile:
            step(params, randn(4, 3))
        products[unused] = sum(event.name == "aten::mm" for event in profile.events())
    assert 0 < products["zeros"] < products["none"]


def test_inside_another_transform_it_runs_eagerly(graphs):
    inner, w = gs.grad(lambda w: w.sin().sum(), sync=False, compile=True), randn(3)
    assert_exact(gs.grad(lambda w: inner(w).sum())(w), -w.sin())
    assert not graphs


def test_derivatives_written_by_hand(graphs):
    def with_func(w, x):
        return torch.vmap(torch.func.grad(torch.func.grad(lambda x: (w * x).tanh().sum())))(x).square().mean()

    def with_autograd(w, x):
        return torch.autograd.grad((w * x).tanh().sum(), x, create_graph=True)[0].square().mean()

    assert_as_eager(with_func, randn(3), randn(5))
    assert_as_eager(with_autograd, randn(3), randn(3).requires_grad_(), engine="autograd")


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda w: w * 2 if w > 0 else w, "ata-dependent"),
        (lambda w: gs.all_to_all(w[None]), "gs.all_to_all"),
        (gs.grad(torch.sin, sync=False, unused="none"), "nested transform"),
    ],
)
def test_what_cannot_be_compiled_says_why(graphs, fn, reason):
    with refused("compile=False", reason):
        gs.grad(fn, compile=True)(torch.ones(()))


def test_inductor_draws_fresh_random_numbers_and_tells_functions_apart():
    step = gs.grad(lambda w: nn.functional.dropout(w, 0.5).sum(), compile=True)
    first, second = step(torch.ones(256)), step(torch.ones(256))
    assert set(first.tolist()) == {0, 2}
    assert not torch.equal(first, second)
    assert gs.grad(lambda w: (w * 5).sum(), compile=True)(torch.ones(256)).eq(5).all()


def test_inductor_with_options_that_are_tensors(params):
    masks = {"one": {"trunk": torch.rand(4) > 0.5, "one": torch.rand(4), "two": False, "idle": True}}
    options = {"weights": {"metric": 0, "two": torch.tensor(3.0)}, "loss_scale": gs.LossScale()}
    assert_as_eager(heads, params, randn(6, 3), stop={"one": "a"}, masks=masks, **options)


def test_inductor_falls_back_on_its_python_wrapper():
    refusal = mock.patch(
        "torch._inductor.codegen.cpp_wrapper_cpu.CppWrapperCpu.generate", side_effect=KeyError
    )
    with refusal as generate, torch._inductor.config.patch(fx_graph_cache=False):
        assert_as_eager(lambda w: w.cos().sum(), randn(3))
    generate.assert_called_once()


def test_inductor_on_ranks(ranks):
    params, x = {"w": randn(3, 4), "v": randn(4)}, randn(19, 3)

    def work(world):
        import warnings

        def fn(p, x, scale):
            return gs.Mean.of(gs.penalties.r1(lambda x: (x @ p["w"] * scale).tanh() @ p["v"], x), len(x))

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            step = gs.grad(fn, compile=True)
            return [step(params, gs.shard(x[:rows]), rows / 10) for rows in (8, 13, 19)][-1]

    def whole(p):
        rows = x.clone().requires_grad_()
        [slope] = torch.autograd.grad(((rows @ p["w"] * 1.9).tanh() @ p["v"]).sum(), rows, create_graph=True)
        return slope.square().sum(1).mean() / 2

    results = ranks(2, work)
    assert_same_bits(results)
    assert_exact(results[0], plain_grad(whole, params))


def test_argnums_are_told_apart(graphs):
    a, b = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True)
    found = [gs.grad(lambda a, b: a + 10 * b, n, compile=True)(a, b) for n in (0, 1, (0, 1), (1, 0))]
    assert found == [1, 10, (1, 10), (10, 1)]


def test_the_trial_leaves_no_trace_on_the_arguments(graphs):
    def fn(w, state, batch):
        batch["x"], state["n"] = batch["x"] / 4, state["n"] + 1
        return w * batch["x"] * batch.pop("y"), state

    step = gs.grad(fn, has_state=True, compile=True)
    args = torch.ones(()), {"n": torch.tensor(0)}, {"x": torch.tensor(8.0), "y": torch.tensor(3.0)}
    step.explain(*args)
    assert step(*args) == (6, {"n": 1})


def test_a_hook_on_a_parameter_is_refused(graphs):
    with refused("hook on a parameter"):
        gs.grad(lambda w: (w.register_hook(torch.neg), w * 2)[1], compile=True)(torch.ones(()))


@pytest.mark.parametrize("count", [1, 2])
def test_losses_in_a_container_that_cannot_be_traced_are_refused(graphs, count):
    with refused("dicts, tuples, lists"):
        gs.grad(lambda w: [w.sum(), collections.deque([w.square().sum()] * count)], compile=True)(randn(2))


@pytest.mark.parametrize(
    "other",
    [lambda w: {"a": w.sum(), "b": None}, lambda w: {"b": w.square().sum(), "a": w.sum()}],
    ids=["absent", "reordered"],
)
def test_losses_that_differ_between_the_trial_and_the_graph_are_never_mixed_up(graphs, other):
    class Alternating:
        is_odd = False

        def __call__(self, w):
            self.is_odd = not self.is_odd
            return other(w) if self.is_odd else {"a": w.sum(), "b": w.square().sum()}

    step, w = gs.value_and_grad(Alternating(), weights={"a": 100}, compile=True), randn(2)
    for _ in range(3):
        try:
            values, grad = step(w)
        except gs.UsageError as error:
            assert "a counter that fn advances" in str(error)  # noqa: PT017
        else:
            assert_exact(grad, 100 + 2 * w * (values["b"] != 0))


def test_a_graph_that_comes_to_write_a_parameter(graphs):
    def fn(w, x):
        return (w * 2).sum() + x.add_(1).sum()

    step, w = gs.grad(fn, compile=True, engine="autograd"), randn(2)
    step(w, randn(2))
    with refused("in place"):
        step(w, w)


def test_two_threads_each_get_their_own_gradient(monkeypatch):
    from torch._dynamo.backends.debugging import aot_eager

    meeting, results = threading.Barrier(1), {}

    def meeting_after(*args):
        graph = aot_eager(*args[:2])
        return lambda *inputs: (graph(*inputs), meeting.wait(30))[0]

    def run(k):
        results[k] = gs.grad(lambda w, k: (w * k).sum(), compile=True, sync=False)(
            torch.ones(2), torch.tensor(k)
        )

    monkeypatch.setattr("gradsync._step.compiled.backend.compile_graph", meeting_after)
    run(1.0)
    meeting, parse = threading.Barrier(2), compiled.parse
    monkeypatch.setattr(compiled, "parse", lambda *args: (meeting.wait(30), parse(*args))[1])
    threads = [threading.Thread(target=run, args=(k,)) for k in (2.0, 3.0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert {k: grad.tolist() for k, grad in results.items()} == {k: [k, k] for k in (1, 2, 3)}


@pytest.mark.parametrize("when", ["compiling", "first run", "later run"])
def test_running_out_of_memory_is_reported_as_it_is(monkeypatch, when):
    from torch._dynamo.backends.debugging import aot_eager

    events = []

    def reach(event):
        events.append(event)
        if event == when:
            raise torch.OutOfMemoryError("no room")

    def backend(*args):
        reach("compiling")
        graph = aot_eager(*args[:2])
        return lambda *inputs: reach("later run" if "first run" in events else "first run") or graph(*inputs)

    monkeypatch.setattr("gradsync._step.compiled.backend.compile_graph", backend)
    forget_plans()
    step = gs.grad(lambda w: w.sin().sum(), compile=True)
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        [step(torch.ones(2)) for _ in range(2)]
    assert events.count(when) == 1


def test_a_captured_tensor_is_written_once(graphs):
    seen, norm = torch.zeros(()), nn.BatchNorm1d(2).requires_grad_(False)

    def fn(w, x):
        seen.add_(1)
        return norm(x * w).sum()

    step, x = gs.grad(fn, compile=True, engine="autograd"), torch.tensor([[0.0, 0], [20, 20]])
    step.explain(torch.ones(2), x)
    step(torch.ones(2), x)
    assert (seen, norm.num_batches_tracked, norm.running_mean.tolist()) == (1, 1, [1, 1])
