"""A module as the parameters, against `backward()` and a torch optimizer in one process."""

import copy
import dataclasses
import warnings

import matplotlib.pyplot as plt
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradsync as gs
from tests.autodiff.test_reentry import Reentrant
from tests.reference import assert_exact, assert_same_bits, counting, randn, refused, small_buckets

X = randn(6, 3, seed=0)


def grads_of(model):
    return {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


class Net(nn.Module):
    """`wrap` runs its middle layer. One head is idle, one weight is tied and one bias is frozen."""

    def __init__(self, wrap=lambda layer, h: layer(h)):
        super().__init__()
        self.first, self.middle, self.last, self.idle = (nn.Linear(3, 3).double() for _ in range(4))
        self.last.weight, self.wrap = self.first.weight, wrap
        self.last.bias.requires_grad_(False)
        self.listed = [self.middle.bias]

    def forward(self, x):
        h = self.wrap(lambda h: gs.tag(self.middle(h), "middle").tanh() + h, self.first(x))
        return self.last(h) * self.listed[0]


WRAPS = {
    "plain": lambda layer, h: layer(h),
    "reentrant checkpoint": lambda layer, h: checkpoint(layer, h, use_reentrant=True),
    "checkpoint": lambda layer, h: checkpoint(layer, h, use_reentrant=False),
    "gs.checkpoint": gs.checkpoint,
    "reversible": lambda layer, h: Reentrant.apply(h, layer),
}


def counted(model, x):
    y = model(x)
    return {"a": gs.Mean(y.square().sum(), len(x)), "b": gs.Mean(y[:, 0].sin().sum(), len(x))}


def plain(model, x, weights=(1, 1)):
    twin = copy.deepcopy(model)
    y = twin(x)
    ((weights[0] * y.square().sum() + weights[1] * y[:, 0].sin().sum()) / len(x)).backward()
    return grads_of(twin)


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_every_option_equals_backward_on_uneven_ranks(ranks, wrap):
    model = Net(wrap)
    model.middle.weight.register_hook(lambda grad: grad)

    def work(world):
        x, found = X[:4] if world.rank else X[4:], {}
        earlier = model.first.bias.grad = torch.ones(3, dtype=torch.float64)
        for name, options in {
            "default": {},
            "scaled": {"loss_scale": 8},
            "overlap": {"overlap": True},
        }.items():
            with small_buckets():
                step = gs.grad(counted, weights={"b": 3}, **options)
                found[name] = [step(model, x), step(model, x), step(model, gs.Microbatches.split(x, 2))]
        masked = gs.grad(counted, masks={"a": gs.mask(model, only="middle.*")})(model, x)
        stopped = gs.grad(counted, stop={"a": "middle"})(model, x)
        _, jac = gs.value_and_jacobian(counted)(model, x)
        assert [x.grad for x in model.parameters() if x is not model.first.bias] == [None] * 6
        assert (model.first.bias.grad is earlier, earlier.tolist()) == (True, [1, 1, 1])
        assert gs.verify(gs.grad(counted), model, X)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "None of the inputs")  # torch says so under `no_grad` too.
            return found, masked, stopped, jac["b"], gs.evaluate(counted)(model, x)["a"]

    results = ranks(2, work)
    assert_same_bits(results)
    found, masked, stopped, row, value = results[0]
    assert_exact(found, {name: [plain(model, X, (1, 3))] * 3 for name in found})
    assert found["default"][0]["idle.weight"] is None
    both, second = plain(model, X), plain(model, X, (0, 1))
    assert_exact(row, second)
    assert_exact(masked, {name: (both if "middle" in name else second)[name] for name in both})
    assert_exact(value, model(X).square().sum().detach() / 6)

    twin = copy.deepcopy(model)
    h = twin.first(X)
    (twin.last(twin.middle(h).detach().tanh() + h) * twin.middle.bias).square().sum().div(6).backward()
    twin(X)[:, 0].sin().mean().backward()
    assert_exact(stopped, grads_of(twin))


def test_a_gan_trains_as_in_one_process_with_the_critics_buffers(ranks):
    def build():
        torch.manual_seed(0)
        critic = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4)), nn.Tanh())
        return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double(), critic.double()

    def generator_loss(generator, critic, z):
        return -critic(generator(z)).mean()

    def critic_loss(critic, generator, z):
        fake = generator(z).detach()
        return critic(fake).mean() - critic(z).mean() + gs.penalties.r1(lambda x: critic(x).sum(1), z)

    def work(world, engine):
        models = [gs.sync_batchnorm(model) for model in build()]
        opt = gs.optimizer(torch.optim.Adam, lr=0.1, eps=0.1)
        states = [opt.init(model) for model in models]
        for _ in range(3):
            for n, loss in enumerate((generator_loss, critic_loss)):
                grads = gs.grad(loss, engine=engine)(models[n], models[1 - n], gs.shard(X))
                returned, states[n] = opt.step(models[n], grads, states[n])
                assert returned is models[n]
        assert not any(x.grad is not None for model in models for x in model.parameters())
        return [model.state_dict() for model in models]

    results = [ranks(2, work, engine) for engine in ("auto", "func")]
    models = build()
    opts = [torch.optim.Adam(model.parameters(), lr=0.1, eps=0.1) for model in models]
    for _ in range(3):
        for n, loss in enumerate((generator_loss, critic_loss)):
            opts[n].zero_grad()
            loss(models[n], models[1 - n], X).backward()
            opts[n].step()
    assert_exact(results, [[[model.state_dict() for model in models]] * 2] * 2)


def test_modules_and_tensors_share_a_tree(engine):
    first, second = nn.Linear(3, 3).double(), nn.Linear(3, 3).double()
    second.weight = first.weight
    tree = {"first": first, "gain": randn(), "rest": [second, randn(2)]}

    def loss(tree):
        assert tree["first"] is first
        return (tree["gain"] * tree["rest"][0](tree["first"](X))).square().sum()

    grads = gs.grad(loss, engine=engine)(tree)
    gain = tree["gain"].clone().requires_grad_()
    loss(tree | {"gain": gain}).backward()
    rest = [{"bias": second.bias.grad}, torch.zeros(2).double()]
    assert_exact(grads, {"first": grads_of(first), "gain": gain.grad, "rest": rest})
    assert gs.mask(tree, only="rest.*")["rest"] == [{"bias": True}, True]


def test_the_leaves_are_those_of_this_call_and_unused_overrides_none():
    model = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)]).double()
    step = gs.grad(lambda model: model[0](X).sum())
    assert [x is None for x in step(model).values()] == [False, False, True, True]
    model[0].bias.requires_grad_(False)
    del model[1]
    assert_exact(step(model), {"0.weight": X.sum(0, keepdim=True)})
    model.append(nn.Linear(3, 1).double())
    assert gs.grad(lambda model: model[0](X).sum(), unused="zeros")(model)["1.bias"] == 0


def test_a_parameter_that_one_rank_uses_gets_its_gradient_everywhere(ranks):
    model = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1), nn.Linear(3, 1)]).double()
    for grads in ranks(2, lambda world: gs.grad(lambda m: m[world.rank](X).sum())(model)):
        assert [grads[f"{n}.bias"] for n in range(3)] == [3, 3, None]


def test_fn_runs_once_and_may_freeze_a_layer_or_call_backward():
    model, batches = Net(), iter([X, 2 * X])

    def loss(model):
        x = next(batches).clone().requires_grad_()
        model(x).sum().backward()
        model.middle.requires_grad_(False)
        fooled = model(x.detach() + x.grad).sum()
        model.middle.requires_grad_(True)
        return fooled + model(x).square().sum()

    grads = gs.grad(loss)(model)
    assert next(batches)[0, 0] == 2 * X[0, 0]
    assert model.first.weight.grad is None
    batches = iter([X])
    value = loss(model)
    model.zero_grad()
    value.backward()
    assert_exact(grads, grads_of(model))


def test_hooks_run_as_under_backward():
    model = nn.Linear(3, 1).double()
    model.weight.register_hook(lambda grad: 2 * grad)
    model.bias.register_post_accumulate_grad_hook(lambda bias: bias.grad.neg_() is None or None)
    model.register_forward_hook(lambda module, args, y: 3 * y)
    grads = gs.grad(lambda model: model(X).sum())(model)
    model(X).sum().backward()
    assert_exact(grads, grads_of(model))
    assert grads["bias"] == -18


def test_a_tree_is_differentiated_through_a_module_with_a_reentrant_checkpoint():
    model, source = Net(WRAPS["reentrant checkpoint"]), randn(3).requires_grad_()
    shift, outside = source.exp(), nn.Linear(3, 3).double()
    grad = gs.grad(lambda x, model: outside(model(x + shift)).sum())(X, model)
    assert [x.grad for x in (source, outside.bias, *model.parameters())] == [None] * 9
    x = X.clone().requires_grad_()
    outside(model(x + shift)).sum().backward()  # The graph of `shift` is still there.
    assert_exact(grad, x.grad)


def test_a_collective_inside_a_reentrant_checkpoint_weighs_uneven_ranks(ranks):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, track_running_stats=False)).double()

    def loss(model, x):
        return gs.Mean(checkpoint(model[1], model[0](x), use_reentrant=True).exp().sum(), len(x))

    results = ranks(2, lambda world: gs.grad(loss)(gs.sync_batchnorm(model), X[2:] if world.rank else X[:2]))
    model(X).exp().sum().div(6).backward()
    assert_exact(results, [grads_of(model)] * 2)


def test_a_gradient_that_comes_after_its_bucket_has_left_is_an_error():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double()

    def loss(model, layer):
        return model[1](Reentrant.apply(model[0](X), layer)).square().sum()

    with small_buckets():
        gs.grad(loss, overlap=True)(model, torch.sin)
        with refused("already been sent", "overlap"):
            gs.grad(loss, overlap=True)(model, model[1])
        gs.grad(loss)(model, torch.sin)
        grads = gs.grad(loss)(model, model[1])
    loss(model, model[1]).backward()
    assert_exact(grads, grads_of(model))


def test_gs_checkpoint_recomputes_with_the_first_runs_buffers():
    model = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)), nn.BatchNorm1d(3)
    ).double()
    twin = copy.deepcopy(model)
    grads = gs.grad(lambda m: gs.checkpoint(m, gs.checkpoint(m, X).sin()).exp().sum())(model)
    twin(twin(X).sin()).exp().sum().backward()
    assert_exact((grads, model.state_dict()), (grads_of(twin), twin.state_dict()))


def test_a_nested_transform_takes_the_module(engine):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double()
    inner = gs.grad(lambda model: model(X).square().sum(), sync=False)
    grads = gs.grad(lambda model: sum(x.square().sum() for x in inner(model).values()), engine=engine)(model)
    slopes = torch.autograd.grad(model(X).square().sum(), list(model.parameters()), create_graph=True)
    sum(x.square().sum() for x in slopes).backward()
    assert_exact(grads, grads_of(model))


class Observer(nn.Linear):
    def __init__(self, write):
        super().__init__(3, 3, dtype=torch.float64)
        self.register_buffer("seen", torch.zeros(3, dtype=torch.float64))
        self.write = write

    def forward(self, x):
        self.write(self, x)
        return super().forward(x).sum()


WRITES = {
    "in place": lambda m, x: m.seen.add_(x.sum(0)),
    "rebound": lambda m, x: setattr(m, "seen", m.seen + x.sum(0)),
    "through data": lambda m, x: m.seen.data.add_(x.sum(0)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_buffer_that_takes_the_batch_is_an_error_until_it_is_named(ranks, write):
    def work(world):
        def fresh():
            torch.manual_seed(0)
            return {"net": Observer(write)}

        def loss(tree, x):
            return tree["net"](x)

        x, found = gs.shard(X), []
        with pytest.raises(gs.ReplicaError, match=r"'net\.seen'.*reduce_state"):
            gs.grad(loss)(fresh(), x)
        late = fresh()
        gs.grad(loss)(late, X)
        with pytest.raises(gs.ReplicaError, match=r"'net\.seen'.*reduce_state"):
            gs.grad(loss)(late, x)
        for name, how in (("seen", "sum"), ("net.*", "sum"), ("seen", "local")):
            tree = fresh()
            gs.grad(loss, reduce_state={name: how})(tree, gs.Microbatches.split(x, 2))
            gs.evaluate(loss, reduce_state={name: how})(tree, x)
            found.append(tree["net"].seen)
        return found

    for rank, found in enumerate(ranks(2, work)):
        assert_exact(found, [2 * X.sum(0), 2 * X.sum(0), 2 * X.chunk(2)[rank].sum(0)])


def test_running_statistics_are_averaged_and_explain_and_verify_leave_them_alone(ranks):
    def work(world):
        model, step = nn.BatchNorm1d(3).double(), gs.grad(lambda model, x: model(x).exp().mean())
        explanation = step.explain(model, X)
        assert not gs.verify(step, model, X)
        assert "Engine: autograd" in str(explanation)
        assert explanation.reached == {"loss": ("bias", "weight")}
        step(model, gs.shard(X))
        with counting() as counts:
            step(model.eval(), gs.shard(X))
        return model.running_mean, model.num_batches_tracked.item(), counts["allreduce_"]

    assert_exact(ranks(2, work), [(0.1 * X.mean(0), 1, 1)] * 2)


@pytest.mark.parametrize("route", ["module", "tree", "beside", "sync_grads"])
def test_a_frozen_layer_that_differs_is_an_error_at_once_and_one_that_drifts_soon(ranks, route):
    def work(world):
        def run(model, **options):
            if route == "sync_grads":
                model(X).sum().backward()
                return gs.sync_grads(model)
            if route == "tree":
                params, apply = gs.functional(model)
                return gs.grad(lambda params: apply(params, X).sum(), **options)(params)
            if route == "beside":
                return gs.grad(lambda x, model: model(x).sum(), **options)(X, model)
            return gs.grad(lambda model: model(X).sum(), **options)(model)

        model = nn.Sequential(*(nn.Linear(3, 3).requires_grad_(n == 0) for n in range(4))).double()
        model[2].bias.data[1] += world.rank
        with pytest.raises(gs.ReplicaError, match=r"'2\.bias'.*gs\.broadcast"):
            run(model)
        if route != "sync_grads":
            run(model, reduce_state={"2.bias": "local"})
        run(gs.broadcast({"model": model})["model"])
        model[3].weight.data[0, 0] += world.rank
        with pytest.raises(gs.ReplicaError, match=r"'3\.weight'"):
            [run(model) for _ in range(8)]

    ranks(2, work)


def quietly(fn):
    def call(*args):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return fn(*args)

    return call


def test_buffers_of_every_kind_are_compared(ranks):
    def work(world):
        from torch.testing._internal.two_tensor import TwoTensor

        kinds = {
            "wrapped": lambda x: TwoTensor(torch.ones(3), x),
            "quantized": lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
            "sparse": torch.Tensor.to_sparse,
            "expanded": lambda x: x[:1].expand(9000, 2),
            "bool": lambda x: x > 1,
        }
        for make in map(quietly, kinds.values()):
            model, step = nn.Linear(1, 1), gs.grad(lambda model: model(torch.ones(1)))
            model.register_buffer("offloaded", torch.ones(2, device="meta"))
            model.register_buffer("kept", make(torch.ones(3)))
            step(model), step(model)
            model.kept = make(torch.ones(3) + world.rank)
            with pytest.raises(gs.ReplicaError, match="'kept'"):
                step(model), step(model)

    ranks(2, work)


def test_ranks_may_run_different_modules_with_frozen_parts(ranks):
    def work(world):
        experts = [
            gs.functional(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1).requires_grad_(False))) for _ in "ab"
        ]
        step = gs.grad(lambda trees, n: None if n > 1 else experts[n][1](trees[n], X.float()).sum())
        return [step([params for params, _ in experts], world.rank + shift) for shift in (0, 1, 0)]

    assert_same_bits(ranks(2, work))


def test_a_parameter_that_forward_writes_is_right_alone_and_an_error_if_ranks_drift(ranks):
    model = nn.Embedding(4, 3, max_norm=0.1).double()

    def work(world):
        step = gs.grad(lambda model, tokens: model(tokens).square().sum())
        grads = step(model, torch.tensor([0]))
        with pytest.raises(gs.ReplicaError, match="'weight'"):
            step(model, torch.tensor([1 + world.rank]))
        return grads

    results = ranks(2, work)
    model(torch.tensor([0])).square().sum().backward()
    assert_exact(results, [grads_of(model)] * 2)


@pytest.mark.usefixtures("graphs")
def test_a_compiled_step_takes_the_module_and_writes_its_buffers():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh()).double()
    model.idle = nn.Parameter(randn(2))
    twin, step = copy.deepcopy(model), gs.grad(lambda model, x: F.softplus(model(x)).mean(), compile=True)
    opt, twin_opt = gs.optimizer(torch.optim.SGD, lr=0.1), torch.optim.SGD(twin.parameters(), lr=0.1)
    for x in (X, X.sin()):
        grads = step(model, x)
        twin.zero_grad()
        F.softplus(twin(x)).mean().backward()
        assert_exact(grads, grads_of(twin))
        opt.step(model, grads, opt.init(model))
        twin_opt.step()
    assert_exact(model.state_dict(), twin.state_dict())


def test_a_scripted_module():
    model = quietly(torch.jit.script)(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double())
    step = gs.grad(lambda model: model(X).exp().sum())
    step.explain(model)
    grads = step(model)
    assert model.state_dict()["1.num_batches_tracked"] == 1
    model(X).exp().sum().backward()
    assert_exact(grads, grads_of(model))


def test_a_module_is_launched_and_plotted():
    model, step = Net(), gs.value_and_jacobian(counted)
    [(trained, grads)] = gs.launch(lambda model: (model, gs.grad(counted)(model, X)), model, nprocs=1)
    assert_exact((trained.state_dict(), grads), (model.state_dict(), plain(model, X)))
    axes = gs.plot.layer_norms(step(model, X)[1])
    assert "middle" in " ".join(label.get_text() for label in axes.get_xticklabels() + axes.get_yticklabels())
    plt.close(axes.figure)


def test_modules_that_cannot_be_differentiated():
    step = gs.grad(lambda model: model(X).sum())
    with refused("lazy"):
        step(nn.LazyLinear(2))
    with refused("DataParallel", ".module"):
        step(nn.DataParallel(nn.Linear(3, 2)))
    with refused("no floating"):
        step(nn.Linear(3, 2).requires_grad_(False))
    with refused("'sen'", "Did you mean 'seen'"):
        gs.grad(lambda model: model(X), reduce_state={"sen": "sum"})(Observer(WRITES["in place"]))


def test_some_of_a_modules_parameters_are_stepped_only_in_place():
    model, opt = nn.Linear(3, 1).double(), gs.optimizer(torch.optim.SGD, lr=1.0)
    part, before = {"bias": model.bias}, model.bias.detach().clone()
    grads = {"bias": gs.grad(lambda model: model(X).mean())(model)["bias"]}
    with refused("'bias'", "donate=True"):
        opt.step(part, grads, opt.init(part))
    opt.step(part, grads, opt.init(part), donate=True)
    assert_exact(model.bias.detach(), before - 1)


def test_ranks_that_write_different_buffers_are_an_error(ranks):
    def work(world):
        def loss(model, writes):
            if writes:
                getattr(model, f"center{world.rank}").add_(1)
            return model(X).sum()

        model, step = nn.Linear(3, 1).double(), gs.grad(loss)
        for rank in range(2):
            model.register_buffer(f"center{rank}", torch.zeros(3))
        step(model, False)
        with pytest.raises(gs.ReplicaError, match="center"):
            [step(model, True) for _ in range(3)]

    ranks(2, work)


def test_the_statistics_of_a_layer_in_eval_mode_must_agree(ranks):
    def work(world):
        model = nn.BatchNorm1d(3).double().eval()
        model.running_mean += world.rank
        with pytest.raises(gs.ReplicaError, match=r"running_mean.*gs\.broadcast"):
            gs.grad(lambda model: model(X).sum())(model)
        gs.grad(lambda model: model(X).sum(), reduce_state={"running_mean": "local"})(model)
        assert model.running_mean.tolist() == [world.rank] * 3

    ranks(2, work)


def test_a_module_in_a_dataclass_has_its_buffers_combined(ranks):
    @dataclasses.dataclass
    class Context:
        critic: nn.Module
        parent: object = None

    def work(world):
        context = Context(nn.BatchNorm1d(3, momentum=1.0).double())
        context.parent = context
        gs.grad(lambda x, context: context.critic(gs.shard(x)).pow(3).sum())(X, context)
        assert_exact(context.critic.running_mean, X.mean(0))

    ranks(2, work)
