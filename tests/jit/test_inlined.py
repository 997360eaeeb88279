"""A function whose transforms are inlined is one graph, and gives what the eager function does."""

import collections
import copy
import dataclasses
import logging
import os
import signal
import sys
import traceback
import warnings

import pytest
import torch
from torch import nn

import gradsync as gs
from gradsync._tree.structure import flatten
from tests.reference import (
    assert_exact,
    assert_same_bits,
    counting,
    module_grads,
    plain_grad,
    randn,
    refused,
    small_buckets,
    without_inductor,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
ADAMW = gs.optimizer(torch.optim.AdamW, lr=0.1)
SGD = gs.optimizer(torch.optim.SGD, lr=0.1)
Pair = collections.namedtuple("Pair", ["second", "first"])


def fit(w, x):
    return (x @ w).sin().mean()


def is_one_graph(step):
    return step.explain().eager == {}


def heads(p, x, keep, stopped=lambda y: gs.tag(y, "a")):
    h = (x @ p["trunk"]).tanh()
    y = stopped(h.softmax(1)) * h
    kept = (y @ p["two"].first * keep).sum() / keep.sum()  # It is NaN if nothing is kept.
    return {
        "one": gs.Mean((y @ p["one"]).sin().sum(), len(x)),
        "two": gs.Mean.of([kept, 2 * kept], keep.sum()),
        "metric": (-p["one"].abs()).sqrt().nansum(),
        "number": 3.0,
    }


def heads_in_plain_torch(p, x, keep, weight, mask):
    def part(name, **options):
        def loss(flat):
            tree = {"trunk": flat["trunk"], "one": flat["one"], "two": Pair(None, flat["first"])}
            mean = heads(tree, x, keep, **options)[name]
            return mean.total / len(x) if name == "one" else sum(mean.total) / keep.sum()

        return plain_grad(loss, {"trunk": p["trunk"], "one": p["one"], "first": p["two"].first})

    one, two = part("one", stopped=torch.Tensor.detach), part("two")
    scale = weight if keep.any() else 0
    two = {name: scale * grad.nan_to_num() for name, grad in two.items()}
    unused = Pair(torch.zeros_like(p["two"].second), two["first"])
    return {"trunk": one["trunk"] * mask + two["trunk"], "one": one["one"] / 2, "two": unused}


@pytest.mark.parametrize("size", [1, 2])
def test_every_option_equals_plain_torch(ranks, size):
    p = {"trunk": randn(4, 3).t(), "one": randn(4), "two": Pair(randn(2), randn(4))}
    x, mask = randn(7, 3), torch.rand(4) > 0.5
    cases = [(torch.arange(7) < kept, 0.5 + kept) for kept in (6, 2, 0)]  # One rank keeps nothing, then all.

    def train(p, x, keep, weight):
        masks = {"one": {"trunk": mask, "one": 0.5, "two": False}, "two": {"trunk": 1, "one": 0, "two": 1}}
        options = {"weights": {"metric": 0, "two": weight}, "masks": masks, "loss_scale": 4 * weight}
        return gs.value_and_grad(heads, stop={"one": "a"}, **options)(p, x, keep)

    def work(world):
        step, results = gs.jit(train), []
        with without_inductor() as graphs:
            for keep, weight in cases:
                arguments = p, gs.shard(x), gs.shard(keep), weight
                results.append(step(*arguments))
                mixed = (train if world.rank else step)(*arguments)  # A graph may meet an eager call.
                assert_exact([mixed, train(*arguments)], [results[-1]] * 2)
                results.append(mixed)
        assert len(graphs) == 1
        assert is_one_graph(step)
        assert results[0][1]["trunk"].stride() == p["trunk"].stride()
        assert type(results[0][1]["two"]) is Pair
        return results

    results = ranks(size, work)
    assert_same_bits(results)
    expected = [heads_in_plain_torch(p, x, keep, weight, mask) for keep, weight in cases]
    assert_exact([grads for _, grads in results[0][::2]], expected)


def test_state_buffers_and_mixed_dtypes_on_ranks(ranks):
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).double()
    model[0].bias.requires_grad_(False)
    extra = {
        "z": torch.randn(2, dtype=torch.complex64),
        "half": torch.ones(2).bfloat16(),
        "n": torch.tensor(1),
    }
    x, rules = randn(6, 3), {"seen": "sum", "peak": "max", "own": "local"}

    def loss(params, state, x):
        model, extra = params
        y = model(x) * extra["z"].abs() * extra["half"]
        seen, peak = state["seen"].add_(len(x)), y.max().detach()
        return y.sin().mean(), {"seen": seen, "peak": peak, "own": x.sum(), "same": state["same"] + 1}, y

    def work(world):
        results = []
        for jit in (gs.jit, lambda fn: fn):
            mine, state = copy.deepcopy(model), {"seen": torch.tensor(0), "same": torch.zeros(2)}
            step = jit(gs.value_and_grad(loss, has_state=True, has_aux=True, reduce_state=rules))
            with without_inductor():
                for _ in range(2):
                    given = state | {"peak": randn(seed=0), "own": randn(seed=0)}
                    (value, state, y), grads = step((mine, extra), given, gs.shard(x))
                    assert not y.requires_grad
                results.append((value, dict(state), y, grads, copy.deepcopy(mine.state_dict())))
                assert jit is not gs.jit or is_one_graph(step)
                given["same"] = given["same"] + world.rank
                with pytest.raises(gs.ReplicaError, match="same"):
                    step((mine, extra), given, gs.shard(x))
                given["same"] = state["same"]
                mine[0].bias.data += world.rank
                with pytest.raises(gs.ReplicaError, match=r"0\.bias"):
                    [step((mine, extra), given, gs.shard(x)) for _ in range(3)]
        torch.testing.assert_close(*results)
        assert results[0][1]["seen"] == 12

    ranks(2, work)


def test_a_gan_of_two_modules_equals_torch(ranks):
    generator, critic, z = nn.Linear(2, 3).double(), nn.Linear(3, 1).double(), randn(4, 2)

    def score(critic, generator, z):
        return critic(generator(z)).sin().mean()

    def train(critic, generator, states, z):
        _, first = ADAMW.step(critic, gs.grad(score)(critic, generator, z), states[0])
        _, second = ADAMW.step(generator, gs.grad(score, 1)(critic, generator, z), states[1])
        return first, second

    def work(world):
        mine, step = copy.deepcopy([critic, generator]), gs.jit(train)
        states = tuple(map(ADAMW.init, mine))
        with without_inductor() as graphs:
            for _ in range(3):
                states = step(*mine, states, gs.shard(z))
        assert len(graphs) == 1
        assert is_one_graph(step)
        assert all(x.grad is None for module in mine for x in module.parameters())
        return [module.state_dict() for module in mine]

    results = ranks(2, work)
    for opt in [torch.optim.AdamW(module.parameters(), lr=0.1) for module in (critic, generator)] * 3:
        opt.zero_grad()
        score(critic, generator, z).backward()
        opt.step()
    assert_same_bits(results)
    assert_exact(results[0], [critic.state_dict(), generator.state_dict()])


def test_options_and_the_constants_of_apply_are_compared_between_ranks(ranks):
    def work(world):
        model = nn.Linear(3, 1).double()
        model.bias.requires_grad_(False)
        params, apply = gs.functional(gs.broadcast(model))
        step = gs.jit(lambda p, x, weight: gs.grad(lambda p: apply(p, x).sum(), weights=[weight])(p))
        with without_inductor() as graphs:
            step(params, randn(2, 3), 0.5)
            with pytest.raises(gs.MismatchError, match=r"weights.*1\.25"):
                step(params, randn(2, 3), 0.25 + world.rank)
            model.bias.data += world.rank
            with pytest.raises(gs.ReplicaError, match="bias"):
                step(params, randn(2, 3), 0.5)
        assert len(graphs) == 1

    ranks(2, work)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Inductor drops casts between fused operators")
def test_inductor_keeps_replicas_equal_when_the_ranks_compile_differently(ranks):
    """One rank has an idle parameter, which splits its loop. Then an exchange raises."""
    model, x = nn.ModuleList([nn.Linear(37, 5), nn.Linear(37, 5).bfloat16()]), torch.randn(6, 37)

    def loss(model, x, heads):
        return sum(head(x.to(head.bias.dtype)).square().mean() for head in model[:heads])

    def train(model, state, x, heads):
        for _ in range(1):
            grads = gs.clip_by_global_norm(gs.grad(loss)(model, x, heads), 0.1)
            ADAMW.step(model, grads, state, donate=True)

    def work(world):
        warnings.simplefilter("ignore", DeprecationWarning)
        mine, step = copy.deepcopy(model), gs.jit(train)
        state = ADAMW.init(mine)
        for _ in range(5):
            step(mine, state, gs.shard(x), 2 - world.rank)
        assert is_one_graph(step) == (world.rank == 0)
        assert world.rank == 0 or "unused=" in str(step.explain().eager)
        before = copy.deepcopy((mine.state_dict(), state))
        for parameter in mine.parameters():
            parameter.data += world.rank
        with pytest.raises(gs.ReplicaError):
            step(mine, state, gs.shard(x), 2 - world.rank)
        assert_same_bits([state, before[1]])
        return before

    try:
        assert_same_bits(ranks(2, work))
    finally:
        ranks(2, lambda world: warnings.simplefilter("error"))


def test_an_error_inside_the_graph_reaches_the_other_rank(ranks):
    def work(world):
        step, w = gs.jit(gs.grad(lambda w, index: w[index].sum())), torch.ones(3)
        with without_inductor():
            step(w, torch.tensor([0]))
            if world.rank:
                with pytest.raises(IndexError):
                    step(w, torch.tensor([7]))
            with pytest.raises(gs.MismatchError):
                step(w, torch.tensor([1]))

    ranks(2, work)


def test_a_rank_that_is_lost_inside_the_graph_is_named(jobs):
    def job(rank):
        gs.init()
        step, w = gs.jit(lambda w: w - gs.grad(torch.sum)(w)), torch.ones(3)
        with without_inductor():
            for _ in range(3):
                w = step(w)
            assert is_one_graph(step)
            if rank:
                os.kill(os.getpid(), signal.SIGKILL)
            step(w)

    error = jobs(2, job)[0].result
    assert isinstance(error, gs.RankLostError)
    assert "Rank 1 exited or was killed" in str(error)


def test_collectives_between_the_transforms_stay_in_the_graph(ranks):
    w, x = randn(3), randn(5, 3)

    def train(w, x):
        centred = x - gs.all_sum(x.sum(0)) / gs.all_sum(len(x))
        grad = gs.grad(lambda w: gs.Mean.of(fit(w, centred), len(x)))(w)
        return grad, gs.all_gather(x), gs.all_mean({"peak": x.max()})

    def work(world):
        step, on_a_group = gs.jit(train), gs.jit(lambda x: gs.all_sum(x, group=torch.distributed.group.WORLD))
        with without_inductor():
            found = step(w, gs.shard(x))
            assert on_a_group(torch.ones(())) == 2
            [slope] = torch.autograd.grad(gs.jit(gs.all_sum)(w.requires_grad_()).sum(), w)
        assert_exact(slope, torch.autograd.grad(gs.all_sum(w).sum(), w)[0])
        assert is_one_graph(step)
        assert on_a_group.explain().eager.keys() == {"gs.all_sum"}
        return found

    expected = torch.func.grad(fit)(w, x - x.mean(0)), x, {"peak": (x[:3].max() + x[3:].max()) / 2}
    assert_exact(ranks(2, work), [expected] * 2)


def test_which_gradients_are_none_follows_the_counts(graphs):
    model, x = nn.ModuleDict({"used": nn.Linear(3, 1), "idle": nn.Linear(3, 1)}).double(), randn(4, 3)
    by_rows = gs.jit(gs.grad(lambda model, x: gs.Mean(model["used"](x).sum(), len(x))))
    for rows in (4, 3, 2):
        grads = by_rows(model, x[:rows])
        assert grads["idle.bias"] is None
        assert_exact(grads["used.weight"], x[:rows].mean(0, keepdim=True))
    assert is_one_graph(by_rows)
    assert by_rows(model, x[:0])["used.bias"] is None
    compiled = len(graphs)
    assert by_rows(model, x)["used.bias"] == 1
    assert len(graphs) == compiled  # Its first graphs still serve.

    by_mask = gs.jit(gs.grad(lambda model, keep: gs.Mean((model["used"](x) * keep).sum(), keep.sum())))
    assert by_mask(model, torch.ones(4, 1))["used.bias"] == 1
    assert by_mask(model, torch.zeros(4, 1))["used.bias"] is None
    assert "but for its passes" in str(by_mask.explain())


def test_modules_that_are_tied_or_hidden_are_not_inlined(graphs):
    @dataclasses.dataclass
    class Batch:
        norm: nn.Module

    first, second, x = nn.Linear(3, 3).double(), nn.Linear(3, 3).double(), randn(4, 3)
    second.weight = first.weight
    tied = gs.jit(gs.grad(lambda both: both["b"](both["a"](x)).sin().sum()))
    grads = tied({"a": first, "b": second})
    second(first(x)).sin().sum().backward()
    assert_exact(grads, {"a": module_grads(first), "b": {"bias": second.bias.grad}})
    assert "share a parameter" in str(tied.explain().eager)

    batch = Batch(nn.BatchNorm1d(3).double())
    hidden = gs.jit(gs.grad(lambda w, batch: batch.norm(x * w).sin().sum()))
    hidden(randn(3), batch)
    assert batch.norm.num_batches_tracked == 1
    assert not is_one_graph(hidden)


def test_a_transform_that_is_rebuilt_with_other_numbers_keeps_its_graph(graphs):
    def losses(w, x):
        return {"fit": fit(w, x), "size": w.square().sum()}

    w, x = randn(3), randn(4, 3)
    for weight in (1.0, 0.3, -2, 4):
        grad = gs.grad(losses, weights={"size": weight}, loss_scale=2**weight, compile=True)(w, x)
        assert_exact(grad, torch.func.grad(fit)(w, x) + 2 * weight * w)
    assert len(graphs) == 1


def test_parameters_of_another_shape(graphs):
    step = gs.jit(lambda w, x: gs.grad(fit)(w, x))
    for width in (2, 3, 4):
        w, x = randn(width), randn(5, width)
        assert_exact(step(w, x), torch.func.grad(fit)(w, x))
    assert is_one_graph(step)


def test_where_dynamo_stands_aside_the_step_runs_eagerly(graphs):
    def train(w, x):
        return SGD.step(w, gs.grad(lambda w: fit(w, x), compile=True)(w), {"": {}}, donate=True)[0]

    w, x, step = randn(3), randn(4, 3), gs.jit(train)
    expected = w - 0.1 * torch.func.grad(fit)(w, x)
    with counting() as operators:
        assert_exact(step(w.clone(), x), expected)
    assert (operators["mv"], graphs) == (2, [])
    assert_exact(step(w.clone(), x), expected)
    assert is_one_graph(step)
    with torch.compiler.set_stance("eager_on_recompile"):
        assert_exact(step(w.clone(), x.repeat(2, 1)), expected)


def test_the_trial_of_a_whole_step_leaves_no_trace(graphs):
    class Log(dict):
        steps, logger = 0, logging.getLogger()

    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model, teacher, log = Counting(3, 1), nn.Parameter(torch.zeros(1), requires_grad=False), Log()
    model.calls, model.constant = 0, nn.Buffer(torch.ones(1))
    params, apply = gs.functional(model)

    def train(params, x):
        teacher.data = teacher.data + 1
        log.steps += 1
        target = apply(params, 2 * x)
        grads = gs.grad(lambda p: (apply(p, x) * target).sum())(params)
        teacher.grad = grads["bias"] if teacher.grad is None else teacher.grad + grads["bias"]

    step = gs.jit(train)
    step(params, torch.zeros(1, 3))
    assert is_one_graph(step)
    assert (teacher, teacher.grad, log.steps, model.calls) == (1, params["bias"], 1, 2)


def test_a_module_with_declared_buffers_is_inlined(graphs):
    model, step = nn.Linear(3, 1), gs.jit(gs.grad(lambda model: model(model.points).sum()))
    model.points = nn.Buffer(torch.ones(2, 3))
    assert step(model)["bias"] == 2
    assert is_one_graph(step)


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"wire_dtype": torch.float32}], ids=str)
def test_a_buffer_of_several_buckets(ranks, options):
    params, x = {"a": randn(3, 3), "b": randn(3), "c": randn(3)}, randn(6, 3)

    def loss(p, x):
        return fit(p["b"], x @ p["a"] + p["c"])

    def work(world):
        with small_buckets(), without_inductor():
            step = gs.jit(gs.grad(loss, **options))
            found = [(step.__wrapped__ if n > world.rank else step)(params, gs.shard(x)) for n in (0, 1, 0)]
        assert is_one_graph(step)
        return found

    results, tolerance = ranks(2, work), 1e-6 if "wire_dtype" in options else 1e-12
    assert_same_bits(results)
    torch.testing.assert_close(
        results[0], [plain_grad(lambda p: loss(p, x), params)] * 3, rtol=0, atol=tolerance
    )


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it.
def test_what_dynamo_does_not_guard_is_checked_on_each_call(graphs):
    model, x = nn.Linear(3, 1).double(), randn(4, 3)

    def error(model, target):
        return (model(x) - target).square().mean()

    step = gs.jit(gs.grad(error))
    step(model, randn(4, 1).requires_grad_())
    assert_exact(step(model, model(x + 1)), gs.grad(error)(model, model(x + 1)))
    with refused("computed from the parameters"):
        gs.grad(error, compile=True)(model, model(x + 1))

    descend, w = gs.jit(lambda w, old: (w - gs.grad(fit)(w, x), old), donate_argnums=0), randn(3)
    w, _ = descend(w, randn(3))
    before = w.clone()
    assert_exact(descend(w, w.detach()), (before - torch.func.grad(fit)(before, x), before))

    params, apply = gs.functional(model)
    through_apply = gs.jit(gs.grad(lambda p: apply(p, x).sum()))
    assert through_apply(params)["bias"] == 4
    model.bias.register_hook(torch.neg)
    assert through_apply(params)["bias"] == -4


def test_a_parameter_inside_an_object_in_the_aux_is_detached(graphs):
    @dataclasses.dataclass
    class Aux:
        bias: torch.Tensor

    step = gs.jit(gs.grad(lambda model: (model.bias.sum(), Aux(model.bias)), has_aux=True))
    assert not step(nn.Linear(1, 1))[1].bias.requires_grad


def test_inductor_passes_on_the_error_of_an_operator_in_python():
    @torch.library.custom_op("tests::checked", mutates_args=())
    def checked(xs: list[torch.Tensor]) -> list[torch.Tensor]:
        if xs[0].isnan():
            raise ValueError("not a number")
        return [xs[0].clone()]

    checked.register_fake(lambda xs: [torch.empty_like(xs[0])])
    step = gs.jit(lambda w: checked([gs.grad(torch.sin)(w)]))
    assert step(torch.zeros(())) == [1]
    with pytest.raises(ValueError, match="not a number"):
        step(torch.tensor(torch.nan))


def test_inductor_gives_each_gradient_its_own_memory():
    grads = gs.grad(lambda p: (p[0] + p[1]).sin().sum() + p[2].sum(), compile=True)(
        [randn(3) for _ in "abcde"]
    )
    assert len({grad.data_ptr() for grad in grads}) == 5
    assert all(grad.is_contiguous() for grad in grads)


def test_a_module_goes_stale_if_only_a_copy_in_the_graph_is_stepped(graphs):
    model, x = nn.Linear(3, 1).double(), randn(4, 3)
    params, apply = gs.functional(model)

    def train(params, state):
        clamped = {name: p.clamp(-1, 1) for name, p in params.items()}
        return SGD.step(clamped, gs.grad(lambda p: apply(p, x).sum())(clamped), state)

    step = gs.jit(train)
    step(params, SGD.init(params))
    assert is_one_graph(step)
    with refused("gs.assign_params"):
        model(x)


def test_donated_trees_are_written_by_the_graph_itself(graphs):
    def train(w, average, state, scale, x):
        w, state = ADAMW.step(w, gs.grad(lambda w: fit(w["w"], x), loss_scale=scale)(w), state)
        return w, {"w": average["w"].lerp(w["w"], 0.5)}, state, scale.update(gs.all_finite(w))

    w, x, step = {"w": randn(3)}, randn(4, 3), gs.jit(train, donate_argnums=(0, 1, 2, 3))
    carried = w, {"w": randn(3)}, ADAMW.init(w), gs.LossScale(growth_interval=1)
    tensors = flatten(carried)[0]
    for _ in range(2):
        expected = train(*copy.deepcopy(carried), x)
        with torch.profiler.profile(acc_events=True, record_shapes=True) as profile:
            carried = step(*carried, x)
        assert_exact(flatten(carried)[0], flatten(expected)[0])
        assert all(new is old for new, old in zip(flatten(carried)[0], tensors, strict=True))
    [by_host] = [event for event in profile.events() if event.name == "aten::_foreach_copy_"]
    assert len([x for x in by_host.cpu_children if x.name == "aten::copy_"]) == 2  # The loss scale's.

    swap = gs.jit(lambda a, b: (b, a), donate_argnums=(0, 1))
    assert swap(torch.zeros(1), torch.ones(1)) == (1, 0)


@pytest.mark.parametrize("size", [1, 2])
def test_the_python_of_a_steady_call_does_not_grow_with_the_model(ranks, size):
    def train(model, state, x):
        value, grads = gs.value_and_grad(lambda model: model(x).square().mean())(model)
        return *SGD.step(model, gs.clip_by_global_norm(grads, 1.0), state), value

    def work(world):
        step, counts = gs.jit(train), []
        for layers in (2, 5):
            model, calls = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))), []
            state = SGD.init(model)

            def note(frame, event, _, calls=calls):
                # How long a rank waits for its peer is up to chance.
                is_waiting = any(f.f_code.co_name == "_wait" for f, _ in traceback.walk_stack(frame))
                if event == "call" and "gradsync" in frame.f_globals.get("__name__", "") and not is_waiting:
                    calls.append(frame.f_globals["__name__"])

            with without_inductor():
                for _ in range(3):
                    step(model, state, torch.ones(4, 2))
                sys.setprofile(note)
                step(model, state, torch.ones(4, 2))
                sys.setprofile(None)
            assert not [name for name in calls if "_optim" in name or "_step.arguments" in name]
            counts.append(len(calls))
        assert counts[0] == counts[1]

    ranks(size, work)
