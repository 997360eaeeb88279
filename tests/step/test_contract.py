"""The contract of the transforms in a world of one, under both engines, synced and not."""

import collections
import copy
import dataclasses
import functools
import gc
import types
import weakref

import pytest
import torch
from torch import nn

import gradsync as gs
from tests.reference import F64, assert_exact, counting, plain_grad, randn


@pytest.fixture(params=[True, False], ids=["sync", "local"])
def vg(request, engine):
    return functools.partial(gs.value_and_grad, engine=engine, sync=request.param)


@pytest.fixture
def params():
    return {"trunk": randn(3, 3), "a": randn(3), "b": randn(3)}


def two(p):
    h = p["trunk"].tanh()
    return {"a": (h @ p["a"]).sin().sum(), "b": (h @ p["b"]).cos().sum()}


def test_weights_combine_the_losses_and_leave_the_values_alone(vg, params):
    values, grads = vg(two, weights={"a": -2, "b": torch.tensor(0.25)})(params)
    assert_exact(values, two(params))
    assert_exact(grads, plain_grad(lambda p: -2 * two(p)["a"] + 0.25 * two(p)["b"], params))


def test_names_are_dotted_paths_and_the_longest_prefix_wins(vg):
    def fn(w):
        return {"lm": {"ce": w[0], "z": w[1]}, "aux": [w[2], w[3]]}

    values, grad = vg(fn, weights={"lm": 2, "lm.z": 3, "aux.1": 5})(torch.ones(4))
    assert grad.tolist() == [2, 3, 1, 5]
    assert values == {"lm": {"ce": 1, "z": 1}, "aux": [1, 1]}


@pytest.mark.parametrize("weights", [[2, 3], (2, 3), torch.tensor([2, 3]), {0: 2, "1": 3}])
def test_positional_weights(vg, weights):
    assert vg(lambda w: (w[0], w[1]), weights=weights)(torch.ones(2))[1].tolist() == [2, 3]


def test_a_metric_is_reported_and_its_nan_stays_out(vg):
    values, grad = vg(lambda w: {"loss": 2 * w, "metric": (-w).sqrt()}, weights={"metric": 0})(
        torch.tensor(1.0)
    )
    assert values["metric"].isnan()
    assert grad == 2


def test_none_and_constants_are_losses_without_gradient(vg):
    values, grad = vg(lambda w: (None, 3, torch.tensor(4), w * 5))(torch.tensor(1.0))
    assert values == (0, 3, 4, 5)
    assert grad == 5
    assert vg(lambda w: None)(torch.ones(())) == (0, 0)


def test_grads_keep_structure_order_dtypes_and_strides(vg):
    Pair = collections.namedtuple("Pair", "z a")
    params = {
        "odd": torch.randn(3, dtype=F64),
        "complex": torch.randn(2, 2, dtype=torch.complex128).t(),
        "pair": Pair(torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.tensor(2.0)),
        "mapping": collections.UserDict(y=torch.randn(2).bfloat16(), x=torch.empty(0, 3)),
        "proxy": types.MappingProxyType({"half": torch.randn(3).half()}),
        "others": [torch.arange(3), "text", None, 7],
    }

    def leaves(p):
        return [p["odd"], p["complex"], *p["pair"], *p["mapping"].values(), p["proxy"]["half"]]

    _, grads = vg(lambda p: sum(x.abs().square().sum().double() for x in leaves(p)))(params)
    assert list(grads) == list(params)
    assert [type(part) for part in grads.values()] == [type(part) for part in params.values()]
    assert grads["others"] == [None] * 4
    for grad, x in zip(leaves(grads), leaves(params), strict=True):
        torch.testing.assert_close(grad, 2 * x, check_stride=bool(x.numel()))


def test_argnums_and_keyword_arguments(vg):
    _, grads = vg(lambda a, b, c, *, power: a * b * c**power, (2, 0))(*torch.tensor([2.0, 3, 4]), power=2)
    assert grads == (48, 48)


def test_sparse_gradients_are_made_dense(vg):
    rows = torch.tensor([0, 2, 2])
    _, grad = vg(lambda w: nn.functional.embedding(rows, w, sparse=True).sum())(torch.ones(3, 2))
    assert grad.tolist() == [[1, 1], [0, 0], [2, 2]]


def test_unused_leaves(vg, params):
    def fn(p):
        return p["a"].sum() + 0 * p["b"].sum()

    assert_exact(vg(fn)(params)[1]["trunk"], torch.zeros(3, 3, dtype=F64))
    grads = vg(fn, unused="none")(params)[1]
    assert grads["trunk"] is None
    assert not grads["b"].any()


def test_masks_select_scale_and_broadcast(vg, params):
    column = torch.tensor([True, False, True])
    masks = {"a": {"trunk": column, "a": 0.5, "b": True}, "b": gs.mask(params, without="trunk")}
    first, second = (plain_grad(lambda p, name=name: two(p)[name], params) for name in "ab")
    expected = {"trunk": first["trunk"] * column, "a": 0.5 * first["a"], "b": second["b"]}
    assert_exact(vg(two, masks=masks)(params)[1], expected)


@pytest.mark.parametrize("off", [False, torch.tensor([False])])
def test_no_nan_crosses_a_false_mask(vg, off):
    step = vg(
        lambda p: {"bad": p[0].sqrt().sum() + p[1].sum(), "good": p[0].sum()}, masks={"bad": [off, True]}
    )
    assert step([-torch.ones(1), torch.ones(1)])[1] == [1, 1]


def test_results_hold_no_graph_and_calls_change_nothing(vg):
    params = {"a": nn.Parameter(randn(3)), "b": nn.Parameter(randn(3))}
    teacher, before = nn.Parameter(randn(4)), {name: x.detach().clone() for name, x in params.items()}
    step = vg(lambda p, k: (k * (p["a"] + p["b"]).sum() * teacher.sum(), {"h": p["a"] * 2}), has_aux=True)
    (value, aux), grads = step(params, 1)
    kept = grads["a"].clone()
    step(params, 2)
    grads["b"].zero_()
    assert torch.equal(grads["a"], kept)
    assert not any(x.requires_grad for x in (value, aux["h"], *grads.values()))
    assert all(x.grad is None for x in (teacher, *params.values()))
    assert_exact(dict(params), before)


def test_values_and_state_own_their_storage(vg):
    step = vg(lambda w, s: (w.sum(), {"s": s["s"] + 1, "n": s["n"] + 1}), has_state=True)
    (value, state), _ = step(torch.ones(1000), {"s": torch.ones(2), "n": torch.tensor(1)})
    assert [x.untyped_storage().nbytes() for x in (value, *state.values())] == [4, 8, 8]


def test_no_wrapper_escapes_in_aux(vg):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Box:
        item: torch.Tensor

    def fn(w):
        return w.sum(), (Box(w * 2), torch.distributions.Normal(w, 1), "text", w.shape)

    (_, (box, normal, *rest)), _ = vg(fn, has_aux=True)(torch.ones(2))
    assert box.item.numpy().tolist() == [2, 2]
    assert normal.loc.numpy().tolist() == [1, 1]
    assert repr(rest) == "['text', torch.Size([2])]"


def test_grad_drops_the_losses(engine):
    w, s = torch.tensor(3.0), torch.tensor(1.0)
    assert gs.grad(lambda w: w * w, engine=engine)(w) == 6
    assert gs.grad(lambda w: (w * w, "aux"), has_aux=True, engine=engine)(w) == (6, "aux")
    assert gs.grad(lambda w, s: (w * w, s + 1), has_state=True, engine=engine)(w, s) == (6, 2)
    both = gs.grad(lambda w, s: (w * w, s + 1, "aux"), has_state=True, has_aux=True, engine=engine)
    assert both(w, s) == (6, 2, "aux")


def test_it_differentiates_under_no_grad(vg):
    with torch.no_grad():
        assert vg(lambda w: w * w)(torch.tensor(3.0)) == (9, 6)


def test_the_graph_is_freed_without_the_garbage_collector(vg):
    seen = []

    def fn(w):
        h = gs.tag(w.exp(), "h")
        seen.append(weakref.ref(h))
        return {"a": h.sin().sum(), "b": h.cos().sum(), "metric": h.square().sum()}

    gc.disable()
    try:
        vg(fn, stop={"b": "h"}, weights={"metric": 0})(torch.ones(3))
        assert seen[0]() is None
    finally:
        gc.enable()


def test_losses_with_one_mask_share_a_backward_pass(vg, params):
    with counting() as ops:
        vg(two, weights={"a": 3}, masks={name: gs.mask(params, without="b") for name in "ab"})(params)
    assert ops["tanh_backward"] == 1


def test_a_pass_skips_what_its_mask_excludes(vg, params):
    with counting() as ops:
        vg(two, masks={"a": gs.mask(params, only="a"), "b": gs.mask(params, only="b")})(params)
    assert ops["tanh_backward"] == 0


def test_jacobian_rows(engine, params):
    def fn(p):
        return {**two(p), "metric": p["a"].sum(), "absent": None}

    options = {"weights": {"a": 2, "metric": 0}, "masks": {"b": gs.mask(params, without="trunk")}}
    for sync in (True, False):
        _, jac = gs.value_and_jacobian(fn, engine=engine, sync=sync, **options)(params)
        assert jac.names == ("a", "absent", "b")
        assert_exact(jac["a"], plain_grad(lambda p: 2 * two(p)["a"], params))
        assert_exact(jac["b"], plain_grad(lambda p: two({**p, "trunk": params["trunk"]})["b"], params))
        assert jac.norms()[1] == 0


def test_a_jacobian_pass_skips_other_heads(engine):
    with counting() as ops:
        gs.value_and_jacobian(lambda p: [x.tanh().sum() for x in p], engine=engine)(
            [randn(2) for _ in range(4)]
        )
    assert ops["tanh_backward"] == 4


def test_evaluate_takes_no_gradient():
    w = nn.Parameter(torch.tensor(2.0))
    step = gs.evaluate(lambda x: ({"sum": gs.Mean((w * x).sum(), len(x)), "no": None}, len(x)), has_aux=True)
    with torch.inference_mode():
        values, aux = step(gs.Microbatches.split(torch.arange(5.0), 2))
    assert values == {"sum": 4, "no": 0}
    assert aux == [3, 2]


def test_a_large_buffer_is_reused_only_when_no_result_holds_it():
    step, w = gs.grad(lambda w, k: k * w.sum()), torch.ones(2**21 + 1)
    corner = step(w, 1)[:2].numpy()
    second = step(w, 2)
    address = second.data_ptr()
    del second
    third, fourth = step(w, 3), step(w, 4)
    assert third.data_ptr() == address
    assert (corner.tolist(), third.unique(), fourth.unique()) == ([1, 1], 3, 4)
    assert copy.deepcopy(third).share_memory_().unique() == third.share_memory_().unique() == 3
