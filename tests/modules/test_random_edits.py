"""Random sequences of edits and idioms, on each route, give plain torch's result or a gradsync error."""

import copy
import random

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.utils import parameters_to_vector, parametrizations, parametrize, vector_to_parameters

import gradsync as gs
from tests.reference import F64, assert_exact

RATE = 0.1


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: 2 * grad)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Dropout(0.3)), nn.Linear(3, 1)
        self.teacher = nn.Linear(3, 1).requires_grad_(False)
        self.idioms = set()
        self.double()

    def forward(self, x):
        if "force" in self.idioms:
            x = x.clone().requires_grad_()
        if "torch checkpoint" in self.idioms:
            h = torch.utils.checkpoint.checkpoint(self.body, x, use_reentrant=False)
        else:
            h = gs.checkpoint(self.body, x) if "checkpoint" in self.idioms else self.body(x)
        if "hook" in self.idioms and h.requires_grad:
            h.register_hook(torch.neg)
        y = self.head(Doubling.apply(h) if "function" in self.idioms else h)
        if "momentum" in self.idioms:
            self.teacher.bias.data = 0.7 * self.teacher.bias.data + 0.3 * self.head.bias.data
        loss = (y - self.teacher(x)).square().mean()
        if "force" in self.idioms:
            loss = loss + torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().mean()
        return loss


def toggle(idiom):
    return lambda model: model.idioms.symmetric_difference_update({idiom})


def shrunk(model):
    return {name: 0.9 * x for name, x in model.state_dict().items()}


def weight_norm(model):
    if not parametrize.is_parametrized(model.body[0]):
        parametrizations.weight_norm(model.body[0])


IDIOMS = [
    toggle(name) for name in ("force", "torch checkpoint", "checkpoint", "hook", "function", "momentum")
]
EDITS = [
    lambda m: vector_to_parameters(0.9 * parameters_to_vector(m.parameters()), m.parameters()),
    lambda m: m.load_state_dict(shrunk(m)),
    lambda m: m.load_state_dict(shrunk(m), assign=True),
    lambda m: m.float().double(),
    lambda m: setattr(m, "head", nn.Linear(3, 1).double()),
    lambda m: setattr(m.head, "bias", nn.Parameter(torch.ones(1, dtype=F64))),
    lambda m: m.body.append(nn.Linear(3, 3).double()),
    lambda m: m.body.append(nn.Softsign()),
    lambda m: m.body[0].requires_grad_(False),
    lambda m: m.body[0].requires_grad_(True),
    lambda m: m.teacher.weight.requires_grad_(True),
    lambda m: m.head.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1)),
    lambda m: m.train(not m.training),
    weight_norm,
]


class Plain:
    def __init__(self, model):
        self.model = model

    def step(self, x):
        self.model.zero_grad()
        self.backward(x)
        torch.optim.SGD(self.model.parameters(), lr=RATE).step()

    def backward(self, x):
        self.model(x).backward()

    def sample(self):
        """Bring the module up to date."""

    def refresh(self):
        """Call `gs.functional` again."""

    def duplicate(self):
        self.model = copy.deepcopy(self.model)


class SyncGrads(Plain):
    def backward(self, x):
        super().backward(x)
        gs.sync_grads(self.model)


class AssignGrads(Plain):
    def __init__(self, model):
        super().__init__(model)
        self.refresh()

    def refresh(self):
        self.params, self.apply = gs.functional(self.model)

    def duplicate(self):
        self.model, self.params, self.apply = copy.deepcopy((self.model, self.params, self.apply))

    def grads(self, x):
        return gs.grad(lambda p, x: self.apply(p, x))(self.params, x)

    def backward(self, x):
        gs.assign_grads(self.model, self.grads(x))


class Passed(Plain):
    def step(self, x):
        opt = gs.optimizer(torch.optim.SGD, lr=RATE)
        opt.step(self.model, gs.grad(lambda model, x: model(x))(self.model, x), opt.init(self.model))


class Functional(AssignGrads):
    def step(self, x):
        opt = gs.optimizer(torch.optim.SGD, lr=RATE)
        self.params, _ = opt.step(self.params, self.grads(x), opt.init(self.params))

    def sample(self):
        gs.assign_params(self.model, self.params)


def train(route, seed):
    """The trained weights. A careful user syncs the module before an edit, and takes new params after it."""
    choices = random.Random(seed)
    torch.manual_seed(seed)
    run, is_careful = route(Model()), seed % 2 == 0
    for _ in range(5):
        for _ in range(choices.choice([0, 1, 1, 2])):
            [kind] = choices.choices(["idiom", "edit", "duplicate"], [4, 4, 1])
            if kind == "idiom":
                choices.choice(IDIOMS)(run.model)
            else:
                if is_careful:
                    run.sample()
                choices.choice(EDITS)(run.model) if kind == "edit" else run.duplicate()
                if is_careful:
                    run.refresh()
        run.step(torch.randn(4, 3, dtype=F64))
        if choices.random() < 0.3:
            run.sample()
    run.sample()
    return run.model.state_dict()


@pytest.mark.parametrize("route", [SyncGrads, Passed, AssignGrads, Functional])
@pytest.mark.parametrize("seeds", [range(0, 80, 2), range(1, 160, 2)], ids=["careful", "careless"])
def test_plain_torchs_result_or_an_error(route, seeds):
    for seed in seeds:
        expected = train(Plain, seed)
        try:
            found = train(route, seed)
        except gs.GradSyncError:
            if seed % 2 == 0 or route in (SyncGrads, Passed):
                raise
            continue
        try:
            assert_exact(found, expected)
        except AssertionError as error:
            raise AssertionError(f"Seed {seed} is silently wrong.") from error
