"""A forward pass that writes to parameters, and what `apply` copies."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver

import gradsync as gs
from tests.modules.test_functional import moved
from tests.reference import assert_exact, counting, module_grads, randn, refused


def rebind(t, s):
    t.data = 0.7 * t.data + 0.3 * s.data


def through_data(t, s):
    t.data.mul_(0.7).add_(s.data, alpha=0.3)


@torch.no_grad()
def in_place(t, s):
    t.lerp_(s, 0.3)


@torch.no_grad()
def with_foreach(t, s):
    torch._foreach_lerp_([t], [s], 0.3)


WRITES = [rebind, through_data, in_place, with_foreach]


class Momentum(nn.Module):
    def __init__(self, write, first_write=0):
        super().__init__()
        self.student, self.teacher = nn.Linear(3, 2).double(), nn.Linear(3, 2).double().requires_grad_(False)
        self.write, self.steps = write, -first_write

    def forward(self, x):
        self.steps += 1
        for t, s in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            if self.steps > 0:
                self.write(t, s)
        return (self.student(x) - self.teacher(x)).square().mean()


@pytest.mark.parametrize("first_write", [0, 2])
@pytest.mark.parametrize("write", WRITES)
def test_a_momentum_teacher_equals_one_process(ranks, write, first_write):
    model, batches = Momentum(write, first_write), randn(4, 4, 3)

    def work(world):
        params, apply = gs.functional(model)
        step, opt = gs.grad(apply), gs.optimizer(torch.optim.SGD, lr=0.1)
        opt_state = opt.init(params)
        for x in batches:
            params, opt_state = opt.step(params, step(params, gs.shard(x)), opt_state)
        gs.assign_params(model, params)
        return model.state_dict()

    results, opt = ranks(2, work), torch.optim.SGD(model.student.parameters(), lr=0.1)
    for x in batches:
        opt.zero_grad()
        model(x).backward()
        opt.step()
    assert_exact(results, [model.state_dict()] * 2)


def test_assigning_to_data_under_torch_func_is_an_error_and_no_crash():
    params, apply = gs.functional(Momentum(rebind))
    with refused("`.data`", 'engine="autograd"'):
        gs.grad(apply, engine="func")(params, randn(4, 3))


@pytest.mark.parametrize("write", WRITES)
def test_a_teacher_that_is_not_frozen_is_right_or_an_error(engine, write):
    model, x = Momentum(write).requires_grad_(), randn(4, 3)
    twin, passed, (params, apply) = copy.deepcopy(model), copy.deepcopy(model), gs.functional(model)
    twin(x).backward()
    if engine != "func":
        assert_exact(gs.grad(lambda model: model(x), engine=engine)(passed), module_grads(twin))
    if write is through_data and engine != "func":
        assert_exact(gs.grad(apply, engine=engine)(params, x), module_grads(twin))
    elif write is not through_data:
        with pytest.raises(gs.UsageError, match=r"'teacher\.|`\.data`"):
            gs.grad(apply, engine=engine)(params, x)


def test_a_parameter_that_forward_assigns_is_an_error(engine):
    def forward(m):
        m.bias = nn.Parameter(torch.ones(1), requires_grad=False)
        return m(torch.ones(1))

    params, apply = gs.functional(nn.Linear(1, 1))
    with refused("assigns the parameter 'bias'"):
        gs.grad(lambda p: apply.call(p, forward), engine=engine)(params)


class Codebook(nn.Linear):
    def __init__(self, write, reduce):
        super().__init__(3, 3, dtype=torch.float64)
        self.codes, self.write, self.reduce = nn.Parameter(randn(3), requires_grad=False), write, reduce

    def forward(self, x):
        h = super().forward(x)
        self.write(self.codes, self.reduce(h.detach().mean(0)))
        return (h - self.codes).square().mean()


def reduced_by_torch(x):
    torch.distributed.all_reduce(x)
    return x / 2


@pytest.mark.parametrize("write", WRITES)
def test_a_frozen_codebook_is_an_error_unless_its_update_is_synced(ranks, write):
    x = randn(4, 3)

    def work(world, is_passed):
        def run(reduce):
            torch.manual_seed(0)
            model = Codebook(write, reduce)
            params, apply = (model, lambda model, x: model(x)) if is_passed else gs.functional(model)
            for _ in range(3):
                gs.grad(apply)(params, gs.shard(x))
            return model.codes.data

        with pytest.raises(gs.ReplicaError, match=r"'codes'.*reduce_state"):
            run(torch.clone)
        return [run(gs.all_mean), run(reduced_by_torch)]

    torch.manual_seed(0)
    expected = Codebook(write, torch.clone)
    for _ in range(3):
        expected(x)
    assert_exact(ranks(2, work, False) + ranks(2, work, True), [[expected.codes.data] * 2] * 4)


def test_a_recurrent_layer_that_moves_its_weights_leaves_the_tree_in_place(engine, monkeypatch):
    """cuDNN's layers call `set_` on the weights that they are given. This stands in."""

    def flatten_parameters(self):
        with torch.no_grad():
            for weight in self._flat_weights:
                weight.set_(weight.clone())

    model, x = nn.LSTM(3, 3).double(), randn(4, 3)
    twin, (params, apply) = copy.deepcopy(model), gs.functional(model)
    twin(x)[0].sum().backward()
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flatten_parameters)

    def loss(p):
        return apply(p, x)[0].sum()

    gs.evaluate(loss)(params)
    loss(params)
    if engine != "func":  # On a GPU, torch.func refuses the layer.
        assert_exact(gs.grad(loss, engine=engine)(params), module_grads(twin))
    assert all(params[name].data_ptr() == own.data_ptr() for name, own in model.named_parameters())


def test_buffers_that_forward_resizes_are_assigned():
    model, x = nn.Sequential(nn.Linear(3, 3), PerChannelMinMaxObserver(ch_axis=1)), torch.randn(4, 3)
    twin, (params, state, apply) = copy.deepcopy(model), gs.functional_with_state(model)

    def loss(p, state):
        y, state = apply(p, state, x)
        return y.sum(), state

    _, state = gs.grad(loss, has_state=True)(params, state)
    gs.assign_params(model, params, state)
    twin(x)
    assert_exact(model.state_dict(), twin.state_dict())


class Block(nn.Linear):
    def __init__(self):
        super().__init__(3, 3, dtype=torch.float64)
        self.register_buffer("table", torch.ones(2**17, dtype=torch.float64))
        self.register_buffer("gain", torch.ones((), dtype=torch.float64))

    def forward(self, x):
        self.gain.data.mul_(1.01)  # This write leaves no mark.
        return (super().forward(x) * self.table[:3] * self.gain.item()).tanh()


@pytest.mark.parametrize("engine", ["func", "autograd"])
def test_checkpoints_copy_only_the_buffers_that_change(engine):
    model, x = nn.ModuleList(Block() for _ in range(32)), randn(3)
    params, state, apply = gs.functional_with_state(model)
    params, twin = moved(model, params)

    def forward(blocks, checkpoint):
        h = x
        for block in [*blocks, blocks[0]]:
            h = checkpoint(block, h)
        return h.sum()

    def allocated(checkpoint):
        step = gs.grad(
            lambda p, s: apply.call(p, s, lambda m: forward(m, checkpoint)), has_state=True, engine=engine
        )
        step(params, state)  # A first call compares the buffers' values.
        with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            grads, _ = step(params, state)
        return grads, sum(max(0, event.self_cpu_memory_usage) for event in profile.events())

    (grads, with_checkpoints), (_, without) = allocated(gs.checkpoint), allocated(lambda f, h: f(h))
    forward(twin, lambda f, h: f(h)).backward()
    assert_exact(grads, module_grads(twin))
    assert 2**25 < with_checkpoints < without + 2**20


def test_the_state_is_cloned_with_a_few_operations():
    params, state, apply = gs.functional_with_state(nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(53))))
    with counting() as counts:
        _, new_state = apply(params, state, torch.randn(4, 2))
    assert (counts["clone"], counts["_foreach_mul"]) == (0, 2)
    assert (state["52.num_batches_tracked"], new_state["52.num_batches_tracked"]) == (0, 1)


def test_ten_times_the_layers_with_a_call_for_each_cost_ten_times(engine):
    def work(layers):
        model = nn.ModuleList(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(layers)).eval()
        params, apply = gs.functional(model)

        def loss(p):
            h = torch.ones(1, 2)
            for index in range(layers):
                h = apply.call(p, lambda m, h=h, index=index: m[index](h))
            return h.sum()

        step, events = gs.grad(loss, engine=engine), [0]
        step(params)

        def count(*_):
            events[0] += 1
            return count

        tracer = sys.gettrace()
        sys.settrace(count)
        try:
            step(params)
        finally:
            sys.settrace(tracer)
        return events[0]

    assert work(100) <= 10 * work(10)


@pytest.mark.parametrize("write", WRITES)
def test_a_teacher_that_the_loss_closes_over_is_moved_once_and_in_silence(ranks, write):
    def work(world):
        teacher = nn.Parameter(torch.zeros(2), requires_grad=False)

        def loss(w):
            write(teacher, w)
            return ((w - teacher) * torch.ones(2).requires_grad_()).square().sum()

        return gs.grad(loss)(torch.ones(2)), teacher.data

    torch.testing.assert_close(ranks(2, work), [(torch.full((2,), 1.4), torch.full((2,), 0.3))] * 2)
