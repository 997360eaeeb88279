"""A state that does not fit its parameter or its optimizer is made to fit, or refused."""

import copy
import itertools

import optree
import pytest
import torch
from torch import optim
from torch.utils._python_dispatch import TorchDispatchMode

import gradsync as gs
from tests.optim.test_optimizer import CLASSES, VARIANTS, Plain, make_grads, make_params, own_part, same


class Subclass(optim.AdamW):
    pass


STATEFUL = [(cls, {"momentum": 0.9} if cls is optim.SGD else {}) for cls in CLASSES]
FUSED = [
    (cls, {"fused": True} | ({"momentum": 0.9} if cls is optim.SGD else {}))
    for cls in (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, Subclass)
]


def after_one_step(opt, params):
    return opt.step(params, optree.tree_map(torch.randn_like, params), opt.init(params))


@pytest.mark.parametrize(("cls", "hyper"), STATEFUL + FUSED)
@pytest.mark.parametrize("shape", [(2000, 4), (1, 4), (4, 1000), (1000, 4, 1)])
def test_a_resized_parameter_is_refused(cls, hyper, shape):
    opt = gs.optimizer(cls, **hyper)
    _, state = after_one_step(opt, {"embedding": torch.ones(1000, 4)})
    resized = {"embedding": torch.ones(shape)}
    with pytest.raises(gs.UsageError, match=rf"'embedding' has shape \[{shape[0]}, .*\[1000, "):
        opt.step(resized, resized, state, donate=True)
    assert (resized["embedding"] == 1).all()


@pytest.mark.parametrize(("cls", "hyper"), FUSED)
@pytest.mark.parametrize("donate", [False, True])
def test_a_parameter_may_change_its_layout_between_fused_steps(cls, hyper, donate):
    params = {"w": torch.randn(2, 3, 4, 5)}
    opt, plain = gs.optimizer(cls, lr=0.1, **hyper), Plain(cls, params, lr=0.1, **hyper | {"fused": False})
    state = opt.init(params)
    for layout in (
        torch.contiguous_format,
        torch.channels_last,
        torch.channels_last,
        torch.contiguous_format,
    ):
        grads = {"w": torch.randn(2, 3, 4, 5)}
        params, state = opt.step({"w": params["w"].to(memory_format=layout)}, grads, state, donate=donate)
        plain.step(grads)
    torch.testing.assert_close((params, own_part(state)), plain.result)


@pytest.mark.parametrize("fused", [False, True])
def test_the_state_follows_its_parameters_dtype_as_load_state_dict_has_it(fused):
    opt, plain = gs.optimizer(optim.Adam, fused=fused), Plain(optim.Adam, make_params(), fused=fused)
    plain.step(make_grads(plain.params))
    params, state = copy.deepcopy(plain.result)
    params = optree.tree_map(torch.Tensor.double, params)
    doubled, grads = Plain(optim.Adam, params, fused=fused), optree.tree_map(torch.randn_like, params)
    doubled.inner.load_state_dict(plain.inner.state_dict())
    doubled.step(grads)
    same(opt.step(params, grads, state), doubled.result)


def test_another_optimizers_state_is_refused_wherever_its_names_differ():
    params, optimizers = make_params(), [gs.optimizer(cls, **hyper) for cls, hyper in STATEFUL]
    optimizers.append(gs.optimizer(optim.Adam, amsgrad=True))
    states = [after_one_step(opt, params)[1] for opt in optimizers]
    for (opt, own), other in itertools.product(zip(optimizers, states, strict=True), states):
        turns_amsgrad_off = "Adam" in repr(opt) and other["a"].keys() - own["a"].keys() == {"max_exp_avg_sq"}
        if own["a"].keys() != other["a"].keys() and not turns_amsgrad_off:
            with pytest.raises(gs.UsageError, match=r"for 'a', which is not what .* keeps"):
                opt.step(params, params, other)


@pytest.mark.parametrize(("cls", "hyper"), [*VARIANTS, (optim.SGD, {"momentum": 0.9, "dampening": 0.5})])
def test_an_allocated_state_steps_as_an_empty_one_and_keeps_its_form(cls, hyper):
    params, opt = make_params(), gs.optimizer(cls, **hyper)
    allocated = opt.init(params)
    ours, theirs = (params, allocated), (params, opt.init(params, allocate=False))
    for step in range(3):
        grads = make_grads(params) | ({} if step else {"b": None})
        ours, theirs = (opt.step(run[0], grads, run[1], lr_scale=0.5) for run in (ours, theirs))
        same(ours[0], theirs[0])
        same(optree.tree_map(torch.zeros_like, ours[1]), allocated)


@pytest.mark.parametrize(
    ("cls", "hyper", "late"),
    [
        (optim.Adam, {}, {"amsgrad": True}),
        (optim.RMSprop, {}, {"momentum": 0.9}),
        (optim.SGD, {}, {"momentum": 0.9}),
        (optim.SGD, {"momentum": 0.9}, {"dampening": 0.5}),
    ],
)
def test_a_step_may_turn_on_what_init_did_not_know_of(cls, hyper, late):
    params = make_params()
    opt, plain = gs.optimizer(cls, **hyper), Plain(cls, params, **hyper, **late)
    state = opt.init(params)
    for _ in range(3):
        grads = make_grads(params)
        params, state = opt.step(params, grads, state, hyper=late)
        plain.step(grads)
    same(params, plain.params)


class Watch(TorchDispatchMode):
    """Notes what a device cannot do, or must wait for. Meta tensors stand for the device's."""

    def __init__(self):
        super().__init__()
        self.faults = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if any(
            x.is_meta and x.dtype == torch.float64 for x in optree.tree_leaves(result) if torch.is_tensor(x)
        ):
            self.faults.append(f"float64 from {op}")
        if (
            op is torch.ops.aten._to_copy.default
            and args[0].is_cpu
            and not (result.is_cpu or kwargs.get("non_blocking"))
        ):
            self.faults.append("a blocking copy")
        return result


@pytest.mark.parametrize(("cls", "hyper"), [(optim.AdamW, {}), (optim.SGD, {"momentum": 0.9})])
def test_a_float32_step_makes_no_float64_and_no_blocking_copy(cls, hyper):
    params, opt = make_params("meta"), gs.optimizer(cls, **hyper)
    state, grads, on_the_host = opt.init(params), make_grads(params), torch.tensor(0.5)
    with Watch() as watch:
        assert gs.global_norm([on_the_host, grads]).is_meta
        assert gs.all_finite([on_the_host, grads]).is_meta
        for _ in range(2):
            clipped = gs.clip_by_global_norm(grads, 1)
            params, state = opt.step(params, clipped, state, lr_scale=on_the_host, skip=on_the_host > 1)
    assert not watch.faults
    with watch:
        on_the_host.double().to("meta")
    assert len(watch.faults) == 2
