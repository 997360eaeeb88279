"""`gs.jit` gives the eager result, compiles what it can once, and lists the rest."""

import collections
import contextlib
import copy

import numpy as np
import pytest
import torch
from torch import nn

import gradsync as gs
from gradsync._tree.structure import flatten
from tests.reference import assert_exact, assert_same_bits, randn, refused, without_inductor

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
ADAMW = gs.optimizer(torch.optim.AdamW, lr=0.1)
SGD = gs.optimizer(torch.optim.SGD, lr=0.1)


def fit(w, x):
    return (x @ w).sin().mean()


def test_a_step_on_ranks_equals_torch_and_keeps_its_guards(ranks):
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()).double(), randn(8, 3)
    batches = [x, x, x[:7], x, x[:7]]  # Only one rank's share gets smaller, so it compiles alone.

    def loss(model, x):
        return gs.Mean.of(model(x).square().mean(), len(x))

    def train(model, opt_state, x, rate):
        value, grads = gs.value_and_grad(loss)(model, x)
        return *ADAMW.step(model, gs.clip_by_global_norm(grads, 0.1), opt_state, lr_scale=rate), value

    def work(world):
        mine, step, counts = copy.deepcopy(model), gs.jit(train), []
        state = ADAMW.init(mine)
        with without_inductor() as graphs:
            for number, batch in enumerate(batches):
                returned, state, _ = step(mine, state, gs.shard(batch), 1 / (1 + number))
                counts.append(len(graphs))
            assert returned is mine
            assert counts == ([1, 1, 2, 2, 2] if world.rank else [1] * 5)
            assert step.explain().eager == {}
            result = copy.deepcopy(mine.state_dict())
            mine[0].bias.data += world.rank
            with pytest.raises(gs.ReplicaError):
                step(mine, state, gs.shard(x), 0.1)
        return result

    results = ranks(2, work)
    opt = torch.optim.AdamW(model.parameters())
    for number, batch in enumerate(batches):
        opt.zero_grad()
        opt.param_groups[0]["lr"] = 0.1 / (1 + number)
        model(batch).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        opt.step()
    assert_same_bits(results)
    assert_exact(results[0], model.state_dict())


@pytest.mark.skipif(torch.__version__ < "2.13", reason="dynamo makes a constant of a quotient of floats")
def test_rates_weights_and_loss_scales_compile_nothing_new(graphs):
    opt = gs.optimizer(torch.optim.Adam, groups=[({"w": False, "b": True}, {"weight_decay": 0.5})])

    def train(p, state, scale, x, rate, weight):
        step = gs.grad(lambda p: [fit(p["w"], x), p["b"] ** 2], weights=[1, weight], loss_scale=scale)
        grads = step(p)
        finite = gs.all_finite(grads)
        p, state = opt.step(p, grads, state, hyper={"lr": rate / 2}, skip=~finite)
        return p, state, scale.update(finite), gs.global_norm(grads)

    p, step = {"w": randn(3), "b": randn()}, gs.jit(train)
    ours = theirs = p, opt.init(p), gs.LossScale(growth_interval=1), None
    for number in range(1, 5):
        rest = randn(4, 3) / (number != 3), 0.1 * number, 0.3 * number  # The third step overflows.
        earlier, kept = ours, copy.deepcopy(ours[:2])
        ours, theirs = step(*ours[:3], *rest), train(*theirs[:3], *rest)
        assert_exact((ours[:2], ours[2].value, earlier[:2]), (theirs[:2], theirs[2].value, kept))
        assert_exact(ours[3].nan_to_num(), theirs[3].nan_to_num())
    assert (len(graphs), step.explain().graphs, step.explain().eager) == (1, 1, {})


def test_floats_that_a_graph_computes_and_a_branch_on_a_value(graphs):
    class Trainer:
        @gs.jit
        def train(self, w, x, weight):
            grad = gs.grad(lambda w, x: [fit(w, x), w.sum()], weights=[1, 2 * weight])(w, 2 * x)
            return SGD.step(w, grad if gs.global_norm(grad).item() > 0 else None, {"": {}})[0]

    trainer, w, x, counts = Trainer(), randn(3), randn(4, 3), set()
    for weight in (0.1, 0.2, 0.3):
        assert_exact(trainer.train(w, x, weight), Trainer.train.__wrapped__(trainer, w, x, weight))
        counts.add(len(graphs))
    assert len(counts) == 1
    assert any("item()" in part for part in Trainer.train.explain().eager)


def test_several_transforms_and_values_from_outside(graphs):
    settings = {"radius": 0.05, "shift": randn(3)}
    Pair = collections.namedtuple("Pair", ["w", "unused"])
    gradient = gs.grad(lambda p, x: fit(p.w + settings["shift"], x), unused="none")

    def sam(p, state, x):
        slope = gradient(p, x)
        nearby = Pair(p.w + settings["radius"] * slope.w / gs.global_norm(slope), p.unused)
        return SGD.step(p, gradient(nearby, x), state)

    p, x, step = Pair(randn(3), randn(2)), randn(4, 3), gs.jit(sam)
    for change in (dict, lambda: settings["shift"].add_(1), lambda: settings.update(radius=0.5)):
        change()
        assert_exact(step(p, SGD.init(p), x), sam(p, SGD.init(p), x))
    assert step.explain().eager == {}


def test_a_module_that_its_tree_has_left_behind_becomes_stale(graphs):
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).double()
    twin, x = copy.deepcopy(model), randn(4, 3)
    params, buffers, apply = gs.functional_with_state(model)

    def loss(p, buffers):
        y, buffers = apply(p, buffers, x)
        return y.sin().mean(), buffers

    @gs.jit
    def train(p, buffers, state):
        grads, buffers = gs.grad(loss, has_state=True)(p, buffers)
        p, state = SGD.step(p, grads, state)
        return p, buffers, state

    state, opt = SGD.init(params), torch.optim.SGD(twin.parameters(), lr=0.1)
    for _ in range(3):
        params, buffers, state = train(params, buffers, state)
        opt.zero_grad()
        twin(x).sin().mean().backward()
        opt.step()
    assert_exact(params | buffers, dict(twin.state_dict()))
    assert len(graphs) == 1
    for tensor in (model[0].weight, model[1].running_mean):
        with refused("gs.assign_params"):
            tensor + 1


def test_a_module_follows_a_tree_that_is_stepped_in_its_memory_only(graphs):
    @gs.jit
    def step(params, state, apply):
        return SGD.step(params, gs.grad(lambda p: apply(p, torch.ones(1)).sum())(params), state, donate=True)

    for is_copy in (False, True):
        model = nn.Linear(1, 1, bias=False)
        params, apply = gs.functional(model)
        params, _ = step(copy.deepcopy(params) if is_copy else params, SGD.init(params), apply)
        with refused("gs.assign_params") if is_copy else contextlib.nullcontext():
            assert model(torch.ones(1)) == params["weight"]
    assert len(graphs) == 1  # The second module has reused it.


@pytest.mark.parametrize("in_place", [False, True])
def test_donated_arguments_keep_their_memory(graphs, in_place):
    def train(w, state, x):
        old = w.clone() if in_place else w[:2]
        return *ADAMW.step(w, gs.grad(fit)(w, x), state, donate=in_place), old

    w, x, step = randn(3), randn(4, 3), gs.jit(train, donate_argnums=(0, 1))
    state = ADAMW.init(w)
    memory = w.data_ptr(), state[""]["exp_avg"].data_ptr()
    for _ in range(2):
        expected = train(*copy.deepcopy((w, state)), x)
        w, state, old = step(w, state, x)
        assert_exact((w, state, old), expected)
        assert (w.data_ptr(), state[""]["exp_avg"].data_ptr()) == memory


def test_what_cannot_be_compiled_runs_eagerly_and_is_listed(graphs):
    opt = gs.optimizer(torch.optim.NAdam)

    def branching(w, x):
        return {"a": fit(w, x) if w.sum() > 0 else -fit(w, x), "b": w.square().sum()}

    def train(w, state, x):
        _, jacobian = gs.value_and_jacobian(branching)(w, x)
        return *opt.step(w, gs.rules.upgrad(jacobian) * 2, state), gs.all_sum(w)

    w, x, step = randn(3), randn(4, 3), gs.jit(train)
    for sign in (1, -1):
        assert_exact(step(w * sign, opt.init(w), x), train(w * sign, opt.init(w), x))
    eager = step.explain().eager
    assert eager.keys() == {"gs.value_and_jacobian(branching)", "gs.rules.upgrad", "opt.step", "gs.all_sum"}
    assert "AdamW" in eager["opt.step"]
    assert "ata-dependent" in eager["gs.value_and_jacobian(branching)"]
    assert "gs.rules.upgrad" in str(step.explain())


def test_a_loss_has_its_effects_once_and_a_new_hook_is_noticed(graphs):
    model, x, calls, numbers = nn.Linear(3, 1).double(), randn(4, 3), [], iter([2.0, 3.0])

    def counting(model):
        calls.append(None)
        return model(x).sum()

    step = gs.jit(gs.grad(counting))
    assert step(model)["bias"] == 4
    model.register_forward_hook(lambda module, args, y: 2 * y)
    assert (step(model)["bias"], len(calls), len(graphs)) == (8, 2, 2)
    step = gs.jit(gs.grad(lambda w: w * next(numbers)))
    assert [step(randn()), step(randn())] == [2, 3]


def test_loops_and_turning_the_compiler_off(graphs):
    def once(w, state, x):
        return SGD.step(w, gs.grad(fit)(w, x), state)

    def looping(w, state, x):
        for _ in range(2):
            w, state = once(w, state, x)
        return w

    w, x, step = randn(3), randn(4, 3), gs.jit(looping)
    with torch.compiler.set_stance("force_eager"):
        expected = step(w, SGD.init(w), x)
        assert_exact(gs.grad(fit, compile=True)(w, x), torch.func.grad(fit)(w, x))
    assert not graphs
    assert_exact(step(w, SGD.init(w), x), expected)
    assert "opt.step" not in step.explain().eager


def test_rules_with_state_and_an_evaluation_run_between_the_graphs(graphs):
    rule, metric = gs.rules.GradVac(), gs.evaluate(fit)

    def train(w, state, x):
        _, jacobian = gs.value_and_jacobian(lambda w: {"a": fit(w, x), "b": w.square().sum()})(w)
        grads, state = rule.step(jacobian, state)
        own = gs.rules.from_gram(jacobian, lambda gram: gram.diagonal().rsqrt())
        return w - grads - own - jacobian["a"] * jacobian.norms()[0], state, metric(w, x)

    arguments, step = (randn(3), rule.init(["a", "b"]), randn(4, 3)), gs.jit(train)
    assert_exact(step(*arguments), train(*arguments))
    assert {"gs.rules.GradVac.step", "gs.evaluate(fit)"} <= step.explain().eager.keys()


def test_a_collective_of_torchs_stays_eager_and_other_calls_are_a_mismatch(ranks):
    def loss(w):
        total = w.detach().clone()
        torch.distributed.all_reduce(total)
        return (w * total).sum()

    def work(world):
        with without_inductor() as graphs:
            step = gs.jit(gs.grad(loss))
            assert (step(torch.ones(1)), graphs) == (2, [])
            with pytest.raises(gs.MismatchError):
                gs.jit(gs.grad(fit))(randn(2 + world.rank, seed=0), randn(4, 2 + world.rank))

    ranks(2, work)


def test_the_usual_errors(graphs):
    w = randn(3)
    with refused("The gradients have 'b'"):
        gs.jit(lambda p: SGD.step(p, {"b": w}, SGD.init(p)))({"a": w})
    with refused("a loss is a scalar"):
        gs.jit(gs.grad(torch.sin))(w)
    with refused("max_norm"):
        gs.jit(lambda w, limit: gs.clip_by_global_norm(w, limit))(w, -1.0)
    with refused("mode", "reduce-overhead"):
        gs.jit(fit, mode="quick")
    with refused("donate_argnums"):
        gs.jit(fit, donate_argnums=2)(w, w)
    with refused("pass the model in"):
        gs.jit(nn.Linear(1, 1))


def test_inside_a_transform_it_is_differentiated(graphs):
    inner = gs.jit(lambda w, x: SGD.step(w, gs.grad(fit, sync=False)(w, x), SGD.init(w))[0])
    w, x = randn(3), randn(4, 3)
    expected = torch.func.grad(lambda w: fit(w - 0.1 * torch.func.grad(fit)(w, x), x))(w)
    assert_exact(gs.grad(lambda w: fit(inner(w, x), x))(w), expected)


@pytest.mark.usefixtures("fake_world")
def test_a_steady_call_on_meta_reads_nothing_and_keeps_its_tensors(graphs):
    def train(w, state, scale, x, rate):
        grads = gs.grad(fit, loss_scale=scale)(w, x)
        finite = gs.all_finite(grads)
        grads = gs.clip_by_global_norm(grads, 1.0)
        w, state = ADAMW.step(w, grads, state, lr_scale=rate, skip=~finite, donate=True)
        return w, state, scale.update(finite)

    w, x = torch.ones(3, device="meta"), torch.ones(4, 3, device="meta")
    step = gs.jit(train, donate_argnums=(0, 1, 2), mode="reduce-overhead")
    carried = step(w, ADAMW.init(w), gs.LossScale(torch.ones((), device="meta")), x, 0.1)
    tensors = flatten(carried)[0]
    for rate in (0.2, 0.3):
        carried = step(*carried, x, rate)  # A meta tensor raises if it is read.
        assert all(new is old and new.is_meta for new, old in zip(flatten(carried)[0], tensors, strict=True))
    assert carried[0] is w
    assert step.explain().eager == {}


def test_inductor_takes_a_rate_as_an_input():
    def train(w, state, x, rate):
        grad = gs.grad(lambda w, x: fit(w, x))(w, x)  # Other tests have left graphs of `fit` itself.
        return ADAMW.step(w, gs.clip_by_global_norm(grad, 0.1), state, lr_scale=rate)

    w, x, step = randn(3), randn(4, 3), gs.jit(train)
    ours = theirs = w, ADAMW.init(w)
    for rate in (1.0, 0.5, 0.0):
        ours, theirs = step(*ours, x, rate), train(*theirs, x, rate)
        assert_exact(ours, theirs)
    assert step.explain().graphs == 1


def test_inductor_follows_a_float_that_an_operator_takes_as_a_constant():
    average = gs.jit(lambda old, new, decay: old.mul(decay).add(new, alpha=1 - decay))
    for decay in (0.5, 0.25):
        assert average(torch.zeros(1), torch.ones(1), decay) == 1 - decay


def test_a_hook_that_a_parameter_already_has_is_run_or_refused(graphs):
    model, x = nn.Linear(3, 1).double(), randn(4, 3)
    gradient = gs.jit(lambda model: gs.grad(lambda model: model(x).mean())(model))
    assert gradient(model)["bias"] == 1
    model.bias.register_hook(lambda grad: 3 * grad)
    assert gradient(model)["bias"] == 3
    with refused("hook on a parameter"):
        gs.grad(lambda model: model(x).mean(), compile=True)(model)


def test_a_loss_with_state_that_cannot_be_undone_runs_once(graphs):
    calls = np.zeros(1)

    def loss(w):
        calls[0] += 1
        return w.sum()

    step = gs.jit(lambda w: gs.grad(loss)(w))
    assert step(torch.ones(())) == 1
    assert calls[0] == 1
    assert "ndarray" in str(step.explain())


def test_a_module_that_is_stepped_in_place_leaves_its_tree_alone(graphs):
    model, x = nn.Linear(3, 1).double(), randn(4, 3)
    start, gradient = gs.functional(model)[0], gs.grad(lambda model: model(x).mean())
    before = start["bias"].clone()
    gs.jit(lambda model, state: SGD.step(model, gradient(model), state))(model, SGD.init(model))
    assert_exact((start["bias"], model.bias.detach()), (before, before - 0.1))
    with refused("'bias'", "donate=True"):
        gs.jit(lambda bias, state: SGD.step(bias, before, state))(model.bias, SGD.init(model.bias))
