"""Optimizer classes from outside torch give what they give in a plain loop, or are refused."""

import collections
import contextlib
import copy
import io
import pickle
import random
import warnings

import pytest
import torch
from torch import nn, optim

import gradsync as gs
from tests.optim.test_optimizer import Plain, make_grads, make_params, own_part, same


class Homemade(optim.Optimizer):
    """Writes into its gradients, nests its state, and may count its steps outside that state."""

    def __init__(self, params, lr=0.1, counts_in=None):
        super().__init__(params, {"lr": lr})
        self.counts_in = counts_in

    def step(self, closure=None):
        places = {"group": self.param_groups[0], "state": self.state, "self": vars(self), None: {}}
        count = places[self.counts_in]["count"] = places[self.counts_in].get("count", 0) + 1
        for group in self.param_groups:
            for param in group["params"]:
                (total,) = self.state[param].setdefault("totals", [torch.zeros_like(param)])
                param.sub_(total.add_(param.grad.mul_(group["lr"] / count)))


class Secretive(optim.Optimizer):
    """Remembers things in the ways that are hardest to see."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})
        self.first_size = float(self.param_groups[0]["params"][0].detach().norm())
        self.drawn = torch.rand(()).item()
        self.total = torch.zeros(())
        self.recent = collections.deque(maxlen=2)
        self.generator = random.Random(0)

    def step(self, closure=None):
        self.total.data += 1
        self.recent.append(self.generator.random())
        for param in self.param_groups[0]["params"]:
            size = self.first_size * self.drawn * self.total * sum(self.recent) * torch.rand(())
            param.data = param.data - size * param.grad


def saved_and_loaded(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


def test_a_class_from_elsewhere_is_kept_pure():
    params = make_params()
    opt, plain = gs.optimizer(Homemade), Plain(Homemade, params)
    state = opt.init(params)
    for _ in range(3):
        given = (params, make_grads(params), state)
        kept = copy.deepcopy(given)
        params, state = opt.step(*given)
        plain.step(kept[1])
        same((*given[:2], own_part(given[2])), (*kept[:2], own_part(kept[2])))
    same((params, own_part(state)), plain.result)


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("place", ["group", "state", "self"])
def test_extra_state_is_carried_and_a_skipped_step_leaves_it(place, donate):
    params = make_params()
    plain = Plain(Homemade, params, counts_in=place)
    state = gs.optimizer(Homemade).init(params)
    for step in range(4):
        opt, grads = gs.optimizer(Homemade, counts_in=place), make_grads(params)
        params, state = saved_and_loaded(opt.step(params, grads, state, skip=step == 2, donate=donate))
        if step != 2:
            plain.step(grads)
    same(params, plain.params)


@pytest.mark.parametrize("donate", [False, True])
def test_what_a_constructor_measures_or_draws_and_what_objects_hold_is_carried(donate):
    params, opt = make_params(), gs.optimizer(Secretive)
    grads, state, address = make_grads(params), opt.init(params), params["a"].data_ptr()
    torch.manual_seed(1)
    plain = Plain(Secretive, params)
    for _ in range(4):
        plain.step(grads)
    torch.manual_seed(1)
    for _ in range(4):
        params, state = opt.step(params, grads, state, donate=donate)
        assert not donate or params["a"].data_ptr() == address
    same(params, plain.params)


@pytest.mark.parametrize(
    ("mischief", "words"),
    [
        (lambda self, param: setattr(self, "seen", {param: 1}), "parameters themselves in 'seen'"),
        (lambda self, param: setattr(self, "seen", {id(param): 1}), "parameters themselves in 'seen'"),
        (lambda self, param: self.state[id(param)].update(n=1), "parameters themselves"),
        (lambda self, param: self.state[param].update(now=param.data), "themselves in their state"),
        (lambda self, param: setattr(self, "steps", (n for n in range(9))), "holds a generator"),
        (lambda self, param: delattr(self, "counts_in"), "deletes 'counts_in'"),
        (lambda self, param: self.param_groups[0].update(lr=0.01), "its own learning rate"),
    ],
)
def test_what_cannot_be_carried_is_refused(mischief, words):
    class Mischievous(Homemade):
        def step(self, closure=None):
            mischief(self, self.param_groups[0]["params"][0])

    opt, x = gs.optimizer(Mischievous), torch.ones(2)
    with pytest.raises(gs.UsageError, match=f"Mischievous .*{words}"):
        opt.step(x, x, opt.init(x), lr_scale=0.5)


def test_another_optimizers_state_and_a_resized_parameter_are_refused():
    lion = gs.optimizer(pytest.importorskip("pytorch_optimizer").Lion)
    params, adam, homemade = make_params(), gs.optimizer(optim.Adam), gs.optimizer(Homemade)
    for opt, other in [(lion, adam), (adam, lion), (homemade, lion), (adam, homemade), (lion, homemade)]:
        _, state = other.step(params, params, other.init(params))
        with pytest.raises(gs.UsageError, match="each optimizer its own state"):
            opt.step(params, params, state)
    _, state = lion.step(params, params, lion.init(params))
    grown = params | {"a": torch.ones(6, 4)}
    with pytest.raises(gs.UsageError, match=r"'a' has shape \[6, 4\].*\[3, 4\]"):
        lion.step(grown, grown, state)


def test_a_rate_that_the_class_once_set_is_never_scaled_twice():
    class Halving(optim.SGD):
        def step(self, closure=None):
            if not self.param_groups[0].get("has_halved"):
                self.param_groups[0].update(lr=self.param_groups[0]["lr"] / 2, has_halved=True)

    opt, x = gs.optimizer(Halving), torch.ones(2)
    _, state = opt.step(x, x, opt.init(x))
    with pytest.raises(gs.UsageError, match="its own learning rate"):
        opt.step(x, x, state, lr_scale=0.5)


def test_leaves_may_be_frozen_unless_the_class_knows_them_by_position():
    class Positional(Homemade):
        def __init__(self, params):
            super().__init__(params)
            self.sums = [torch.zeros_like(param) for param in self.param_groups[0]["params"]]

    params, counting = make_params(), gs.optimizer(Homemade, counts_in="group")
    rest = {"b": params["b"]}
    _, state = counting.step(params, params, counting.init(params))
    _, later = counting.step(rest, rest, state)
    assert later["<optimizer>"]["entries"] == {"group 0": {"count": 2}}
    same(later["a"], state["a"])

    opt = gs.optimizer(Positional)
    _, state = opt.step(params, params, opt.init(params))
    with pytest.raises(gs.UsageError, match="Positional keeps 'sums'"):
        opt.step(rest, rest, state)


STEPS = 12
REQUIRED = {"Ranger21": {"num_iterations": STEPS}}


def target_grads(params, step):
    return {name: param.detach() * 2 + step % 3 - 1 for name, param in params.items()}


def seed_all():
    torch.manual_seed(1)
    random.seed(1)
    pytest.importorskip("numpy").random.seed(1)


def in_a_plain_loop(cls, start, overrides, schedule):
    params = {name: nn.Parameter(value.clone()) for name, value in start.items()}
    groups = [{"params": [params["a"], params["b"]]}, {"params": [params["c"]]}]
    seed_all()
    opt = cls(
        [group | own for group, own in zip(groups, overrides, strict=True)], **REQUIRED.get(cls.__name__, {})
    )
    getattr(opt, "train", lambda: None)()
    rates = [group["lr"] for group in opt.param_groups] if schedule else []
    for step in range(STEPS):
        for group, rate in zip(opt.param_groups, rates, strict=False):
            group["lr"] = rate * (1 - step / 20)
        for name, grad in target_grads(params, step).items():
            params[name].grad = grad
        opt.step()
    trained = {name: param.detach().clone() for name, param in params.items()}
    getattr(opt, "eval", lambda: None)()
    return trained, {name: param.detach() for name, param in params.items()}


def through_gradsync(cls, params, overrides, schedule, needs_pickle):
    masks = [gs.mask(params, without="c"), gs.mask(params, only="c")]
    seed_all()
    params, state = copy.deepcopy(params), gs.optimizer(cls).init(params)
    for step in range(STEPS):
        opt = gs.optimizer(cls, groups=zip(masks, overrides, strict=True), **REQUIRED.get(cls.__name__, {}))
        scale = 1 - step / 20 if schedule else 1
        if step == 3:  # This result is dropped, and so must leave no trace.
            with torch.random.fork_rng():
                opt.step(params, params, state)
        params, state = opt.step(params, target_grads(params, step), state, lr_scale=scale, donate=step % 2)
        if step in (0, 5):
            try:
                params, state = saved_and_loaded((params, state))
            except pickle.UnpicklingError:
                needs_pickle.add(cls.__name__)
                params, state = saved_and_loaded((params, state), weights_only=False)
    return params, opt.eval_params(params, state)


def survey(classes):
    """The names of the classes that run in a plain loop, by outcome. A different result fails the test."""
    outcomes = collections.defaultdict(set)
    start = {"a": torch.randn(4, 6), "b": torch.randn(6, 4), "c": torch.randn(5)}
    for cls in classes:
        overrides = (
            [{"use_muon": True}, {"use_muon": False}] if "use_muon" in (cls.__doc__ or "") else [{}, {}]
        )
        for schedule in (True, False):
            with warnings.catch_warnings(), contextlib.redirect_stdout(None):
                warnings.simplefilter("ignore")
                try:
                    expected = in_a_plain_loop(cls, start, overrides, schedule)
                except Exception:
                    continue
                try:
                    found = through_gradsync(cls, start, overrides, schedule, outcomes["needs pickle"])
                except gs.UsageError:
                    outcomes["refused"].add(cls.__name__)
                    continue
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, msg=cls.__name__)
            outcomes["refused"].discard(cls.__name__)
            outcomes["same"].add(cls.__name__)
            break
    return outcomes


def test_the_classes_of_pytorch_optimizer_give_their_own_results():
    outcomes = survey(pytest.importorskip("pytorch_optimizer.optimizer").OPTIMIZERS.values())
    assert len(outcomes["same"] - outcomes["needs pickle"]) >= 100
    assert {"Lion", "SOAP", "Prodigy"} <= outcomes["same"]


def test_schedulefree_trains_and_evaluates_as_it_does_alone():
    package = pytest.importorskip("schedulefree")
    names = {"AdamWScheduleFree", "RAdamScheduleFree", "SGDScheduleFree", "AdamWScheduleFreeReference"}
    assert survey(getattr(package, name) for name in names)["same"] == names


def test_a_class_without_modes_evaluates_with_its_parameters():
    params, opt = make_params(), gs.optimizer(optim.SGD)
    assert opt.eval_params(params, opt.init(params)) is params
