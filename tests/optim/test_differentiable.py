"""Inside a transform, opt.step is pure arithmetic with torch's results and the right slopes."""

import optree
import pytest
import torch
from torch import nn, optim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import gradsync as gs
from gradsync._optim.optimizer import pure_step
from tests.optim.test_optimizer import Plain, same

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

ADAM = {"betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1}
SETTINGS = [
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
    (optim.Adam, {}),
    (optim.Adam, ADAM | {"amsgrad": True, "maximize": True}),
    (optim.Adam, {"betas": (0.0, 0.9), "weight_decay": 0.1, "decoupled_weight_decay": True}),
    (optim.AdamW, ADAM),
    (optim.RMSprop, {}),
    (optim.RMSprop, {"momentum": 0.5, "centered": True, "alpha": 0.9, "weight_decay": 0.1, "maximize": True}),
    (optim.Adagrad, {}),
    (optim.Adagrad, {"lr_decay": 0.2, "initial_accumulator_value": 0.3, "weight_decay": 0.1, "eps": 0.01}),
]
every_setting = pytest.mark.parametrize(("cls", "hyper"), SETTINGS)


def double(*shape):
    return torch.randn(shape, dtype=torch.float64)


def as_tensors(hyper):
    return optree.tree_map(lambda x: torch.tensor(x, dtype=torch.float64) if type(x) is float else x, hyper)


@every_setting
@pytest.mark.parametrize("allocate", [False, True])
def test_the_arithmetic_gives_torchs_results_and_shares_its_state(cls, hyper, allocate):
    params = {"w": double(3, 2), "complex": torch.randn(2, dtype=torch.complex128), "scalar": torch.randn(())}
    opt, plain = gs.optimizer(cls, lr=0.2, **hyper), Plain(cls, params, lr=0.1, **hyper)
    state = opt.init(params, allocate=allocate)
    for step in range(6):
        grads = optree.tree_map(torch.randn_like, params) | ({} if step else {"w": None})
        options = {"lr_scale": 0.5, "skip": torch.tensor(step == 3)}
        if step == 4:
            params, state = opt.step(params, grads, state, **options)
        else:
            params, state = pure_step(
                opt, params, grads, state, hyper=as_tensors(hyper) if step % 2 else None, **options
            )
        if step != 3:
            plain.step(grads)
    assert_close(params, plain.params)
    assert_close(params["w"], plain.params["w"], rtol=1e-12, atol=0)
    for path, entries in plain.result[1].items():
        assert_close({name: state[path][name] for name in entries}, entries)


@pytest.mark.parametrize("wrt", ["w", "rate"])
def test_the_slopes_of_one_inner_sgd_step(wrt, engine):
    def outer(meta):
        opt = gs.optimizer(optim.SGD, lr=meta["rate"])
        w, _ = opt.step(meta["w"], gs.grad(torch.square, sync=False)(meta["w"]), opt.init(meta["w"]))
        return w.square()

    grads = gs.grad(outer, engine=engine)({"w": torch.tensor(1.0), "rate": torch.tensor(0.1)})
    assert grads[wrt].item() == pytest.approx({"w": 1.28, "rate": -3.2}[wrt])


def finite_differences(fn, tree, h=1e-6):
    leaves, structure = optree.tree_flatten(tree)

    def moved(index, direction):
        return fn(structure.unflatten([x + direction if i == index else x for i, x in enumerate(leaves)]))

    slopes = []
    for index, leaf in enumerate(leaves):
        directions = h * torch.eye(leaf.numel(), dtype=leaf.dtype).view(-1, *leaf.shape)
        slopes.append(
            torch.stack([moved(index, d) - moved(index, -d) for d in directions]).view_as(leaf) / h / 2
        )
    return structure.unflatten(slopes)


@every_setting
def test_slopes_equal_finite_differences_of_torchs_optimizer(cls, hyper):
    """In the parameters, the gradients, the state and every number among the hyperparameters."""
    flags = {name: x for name, x in hyper.items() if type(x) is bool}
    numbers = {name: x for name, x in hyper.items() if name not in flags and x != (0.0, 0.9)}
    numbers.pop("initial_accumulator_value", None)
    warm = Plain(cls, {"w": double(2)}, **hyper)
    warm.step({"w": double(2)})
    stored = warm.result[1]["w"]
    counter = {"step": stored.pop("step")} if "step" in stored else {}
    meta = {"w": double(2), "g": double(2), "state": stored, "hyper": as_tensors(numbers | {"lr": 0.1})}
    meta["scale"] = torch.tensor(0.7, dtype=torch.float64)

    def ours(meta):
        opt, w, state = gs.optimizer(cls, **hyper), meta["w"], {"": meta["state"] | counter}
        for _ in range(3):
            w, state = opt.step(w, w.sin() + meta["g"], state, hyper=meta["hyper"], lr_scale=meta["scale"])
        return w.square().sum()

    def theirs(meta):
        w, numbers = meta["w"].clone(), optree.tree_map(float, meta["hyper"])
        inner = cls([w], **hyper | numbers | {"lr": numbers["lr"] * float(meta["scale"])})
        inner.state[w] = optree.tree_map(torch.clone, meta["state"] | counter)
        for _ in range(3):
            w.grad = w.sin() + meta["g"]
            inner.step()
        return w.square().sum()

    expected = finite_differences(theirs, meta)
    for grad in (torch.func.grad(ours), gs.grad(ours, engine="autograd"), torch.func.jacfwd(ours)):
        assert_close(grad(meta), expected, rtol=1e-5, atol=1e-7)


@every_setting
def test_a_zero_gradient_and_a_skipped_infinite_one_give_no_nan(cls, hyper):
    def outer(meta):
        opt, w = gs.optimizer(cls, lr=meta["rate"], **hyper), meta["w"]
        w, state = opt.step(w, w * torch.tensor([0.0, 1.0]), opt.init(w))
        w, state = opt.step(w, w + torch.inf, state, skip=torch.tensor(True))
        return opt.step(w, w * 0, state)[0].sum()

    value, grads = gs.value_and_grad(outer)({"w": torch.tensor([0.0, 1.0]), "rate": torch.tensor(0.1)})
    assert gs.all_finite((value, grads))
    assert "weight_decay" in hyper or grads["w"][0] == 1


def adapted_loss(meta, tasks):
    """A rate for each leaf, through three steps of Adam on each task."""
    groups = [(gs.mask(meta["start"], only=name), {"lr": rate}) for name, rate in meta["rates"].items()]
    opt = gs.optimizer(optim.Adam, eps=0.01, groups=groups)

    def one(task):
        params, state = meta["start"], opt.init(meta["start"])
        for _ in range(3):
            params, state = opt.step(params, torch.func.grad(task_loss)(params, task), state)
        return task_loss(params, task + 0.1)

    return gs.Mean(torch.vmap(one)(tasks).sum(), len(tasks))


def task_loss(params, task):
    return (torch.tanh(params["w"] * task + params["b"]) - task.sin()).square().sum()


def loss_in_torch(meta, tasks):
    total = 0
    for task in tasks:
        params = {name: nn.Parameter(x.clone()) for name, x in meta["start"].items()}
        inner = optim.Adam(
            [{"params": x, "lr": float(meta["rates"][k])} for k, x in params.items()], eps=0.01
        )
        for _ in range(3):
            inner.zero_grad()
            task_loss(params, task).backward()
            inner.step()
        total += task_loss(params, task + 0.1).detach()
    return total / len(tasks)


def test_meta_gradients_across_ranks(ranks):
    meta = {"start": {"w": double(2), "b": double()}, "rates": as_tensors({"w": 0.1, "b": 0.03})}
    tasks = double(3, 2)

    def on_rank(world):
        return [gs.grad(adapted_loss, engine=x)(meta, gs.shard(tasks)) for x in ("func", "autograd")]

    expected = finite_differences(lambda meta: loss_in_torch(meta, tasks), meta)
    assert_close(ranks(2, on_rank), [[expected] * 2] * 2, rtol=1e-5, atol=1e-8)


def test_a_compiled_transform_differentiates_the_step(graphs):
    start = {"w": double(2), "b": double()}
    bias = gs.mask(start, only="b")

    def outer(meta, task):
        opt = gs.optimizer(optim.Adam, eps=0.01, groups=[(bias, {"lr": 0.03})])
        params, state = meta["start"], opt.init(meta["start"])
        for _ in range(3):
            grads = torch.func.grad(task_loss)(params, task)
            params, state = opt.step(params, grads, state, hyper={"lr": meta["rate"]})
        return task_loss(params, task + 0.1)

    meta, task = {"start": start, "rate": torch.tensor(0.1, dtype=torch.float64)}, double(2)
    expected = finite_differences(
        lambda meta: loss_in_torch({"start": meta["start"], "rates": {"w": meta["rate"], "b": 0.03}}, [task]),
        meta,
    )
    assert_close(gs.grad(outer, compile=True)(meta, task), expected, rtol=1e-5, atol=1e-8)
    assert graphs


@every_setting
def test_a_trace_reads_nothing_and_keeps_the_form_of_the_state(cls, hyper):
    params = {"w": torch.randn(3), "half": torch.randn(2).bfloat16()}
    opt = gs.optimizer(cls, **hyper)

    def step(params, grads, state, scale, skip):
        return pure_step(opt, params, grads, state, lr_scale=scale, skip=skip)

    grads, start = optree.tree_map(torch.randn_like, params), (params, opt.init(params))
    graph = make_fx(step, tracing_mode="fake")(params, grads, start[1], torch.ones(()), torch.tensor(True))
    ours = theirs = start
    for scale, skip in [(0.5, False), (1.0, True), (2.0, False)]:
        ours = graph(ours[0], grads, ours[1], torch.tensor(scale), torch.tensor(skip))
        theirs = opt.step(theirs[0], grads, theirs[1], lr_scale=scale, skip=skip)
    assert_close(ours, theirs)
    same(*(optree.tree_map(torch.zeros_like, run) for run in (ours, start)))


def test_other_classes_and_modules_are_refused():
    opt, model = gs.optimizer(optim.NAdam), nn.Linear(1, 1)
    with pytest.raises(gs.UsageError, match="no gradient passes through NAdam"):
        torch.func.grad(lambda x: opt.step(x, x, opt.init(x))[0].sum())(torch.ones(2))
    opt, grads = gs.optimizer(optim.SGD), dict(model.named_parameters())
    with pytest.raises(gs.UsageError, match="got a module inside a transform"):
        gs.grad(lambda x: opt.step(model, grads, opt.init(model))[0](x).sum())(torch.ones(1))
