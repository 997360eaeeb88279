import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import gradsync as gs
from gradsync._tree.leaves import Spec
from gradsync._tree.structure import flatten
from tests.reference import counting


def of_matrix(matrix):
    return gs.Jacobian.from_grads(dict(enumerate(matrix)))


def in_one_buffer(matrix, shapes, absent=(), keep_none=False):
    """A Jacobian whose leaves are views of `matrix`, as a transform's are of its buffer."""
    sizes = [math.prod(shape) for shape in shapes]
    rows = {
        str(i): [piece.view(shape) for piece, shape in zip(row.split(sizes), shapes, strict=True)]
        for i, row in enumerate(matrix)
    }
    specs, structure = [Spec.of(leaf) for leaf in rows["0"]], flatten(rows["0"])[1]
    for row, leaf in absent:
        rows[str(row)][leaf] = None
    return gs.Jacobian(rows, structure, specs, frozenset(range(len(shapes) * keep_none)))


def flat(leaves):
    return torch.cat([leaf.reshape(-1) for leaf in leaves])


class Outputs(TorchDispatchMode):
    """Records the tensors that operators return."""

    def __init__(self):
        super().__init__()
        self.tensors, self.calls = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls += 1
        self.tensors += [result] if isinstance(result, torch.Tensor) else []
        return result


def test_names_are_sorted_and_positions_are_names():
    jac = gs.Jacobian.from_grads({key: torch.full((1,), float(i)) for i, key in enumerate(["b", 10, 2, "a"])})
    assert jac.names == ("2", "10", "a", "b") == tuple(jac)
    assert (jac[10].item(), jac["2"].item(), len(jac), 2 in jac, "c" in jac) == (1, 2, 4, True, False)


def test_unknown_names_suggest_the_nearest():
    jac = gs.Jacobian.from_grads({"loss1": torch.ones(1), "depth": torch.ones(1)})
    with pytest.raises(gs.UsageError, match="Did you mean 'loss1'"):
        jac["loss_1"]
    with pytest.raises(gs.UsageError, match="Did you mean 'depth'"):
        jac.combine({"dept": 1})


def test_trees_are_aligned_by_path():
    one, two = torch.ones(1), torch.full((1,), 2.0)
    jac = gs.Jacobian.from_grads({"a": {"x": one, "y": two}, "b": {"y": 10 * two, "x": 10 * one}})
    assert_close(jac.combine([1, 1]), {"x": 11 * one, "y": 11 * two})


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({}, "an empty mapping"),
        ([torch.ones(1)], "a list"),
        ({0: torch.ones(1), "0": torch.ones(1)}, "read the same"),
        ({"a": {"x": torch.ones(1)}, "b": {"y": torch.ones(1)}}, "'x' and 'y'"),
        ({"a": {"x": torch.ones(1)}, "b": {"x": torch.ones(2)}}, r"disagree on 'x'.*float32\[2\]"),
        ({"a": {"x": torch.ones(1), "y": torch.ones(1, device="meta")}}, "several devices"),
        ({"a": {"x": torch.ones(1)}, "b": {"x": torch.arange(1)}}, "disagree on 'x'.*int64"),
        ({"a": torch.nn.Linear(1, 1)}, "Linear module"),
    ],
)
def test_bad_gradients_are_refused(grads, message):
    with pytest.raises(gs.UsageError, match=message):
        gs.Jacobian.from_grads(grads)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("shapes", [[(3, 2), (), (0,), (5,)] * 40, [(7,), (300, 200), (1,), (50_001,)]])
@pytest.mark.parametrize("separate", [False, True])
def test_gram_and_combine_match_the_dense_matrix(dtype, shapes, separate):
    scales = torch.tensor([[1e-10], [1], [1e15]])
    matrix = (scales * torch.randn(3, sum(map(math.prod, shapes)), dtype=dtype)).to(dtype)
    jac = in_one_buffer(matrix, shapes)
    if separate:
        jac = gs.Jacobian.from_grads({name: [leaf.clone() for leaf in jac[name]] for name in jac})
    wide = matrix.to(torch.promote_types(dtype, torch.float64))
    norms = wide.norm(dim=1)
    cosines = (wide @ wide.mH).real / norms.outer(norms)
    assert_close(jac.gram() / norms.outer(norms), cosines, rtol=0, atol=1e-13)
    assert_close(jac.cosines(), cosines, rtol=0, atol=1e-13)
    assert_close(jac.norms(), norms, rtol=1e-13, atol=0)
    weights = torch.tensor([1e10, -2, 3e-15], dtype=torch.float64)
    for given in (weights, weights.tolist(), dict(enumerate(weights))):
        assert_close(flat(jac.combine(given)), (weights.to(wide.dtype) @ wide).to(dtype))


def test_half_precision_neither_overflows_nor_rounds_early():
    jac = of_matrix(torch.full((2, 1000), 60000, dtype=torch.float16))
    assert jac.gram().tolist() == [[3.6e12] * 2] * 2
    assert jac.combine([2, -1.5]).unique().tolist() == [30000]
    assert of_matrix(torch.tensor([256] + [1] * 8, dtype=torch.bfloat16)).combine([1] * 9).item() == 264


def test_a_weight_may_lie_outside_the_range_of_float32():
    assert of_matrix(torch.tensor([1, 2.0**-140])).combine([1, 2.0**140]).item() == 2


def test_gram_makes_no_copy_of_the_rows():
    matrix = torch.randn(4, 1_000_000)
    jac = in_one_buffer(matrix, [(1000, 1000)])
    with Outputs() as seen:
        jac.gram()
    storages = [tensor.untyped_storage() for tensor in seen.tensors]
    assert max(s.nbytes() for s in storages if s.data_ptr() != matrix.data_ptr()) < matrix.nbytes / 10


def test_leaves_in_one_buffer_cost_no_more_operators_than_one_leaf():
    counts = []
    for shapes in ([(600,)], [(2,)] * 300):
        jac = in_one_buffer(torch.randn(4, 600), shapes)
        with Outputs() as seen:
            jac.gram()
        counts.append(seen.calls)
    assert counts[0] == counts[1]


def test_the_arithmetic_on_a_modules_jacobian_does_not_grow_with_its_layers():
    counts = []
    for layers in (1, 12):  # A module lists each weight before its bias, and the buffer sorts them.
        params, apply = gs.functional(torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(layers))))
        _, jac = gs.value_and_jacobian(lambda p, apply=apply: list(apply(p, torch.ones(2))))(params)
        with counting() as operators:
            combined = jac.combine([2, 3])
        torch.testing.assert_close(combined, {name: 2 * jac[0][name] + 3 * jac[1][name] for name in params})
        counts.append(operators["mul"] + operators["add_"])
    assert counts == [2, 2]


def test_neighbours_in_memory_with_separate_storages_are_not_joined():
    memory = torch.arange(4.0).numpy()
    jac = gs.Jacobian.from_grads({"a": [torch.from_numpy(memory[:2]), torch.from_numpy(memory[2:])]})
    assert jac.gram().item() == 14


@pytest.mark.parametrize("keep_none", [False, True])
def test_absent_entries_count_as_zeros(keep_none):
    matrix = torch.randn(3, 8, dtype=torch.float64)
    absent = [(0, 1), (2, 1), (1, 2), (0, 3), (1, 3), (2, 3)]
    jac = in_one_buffer(matrix.clone(), [(2,)] * 4, absent, keep_none)
    for row, leaf in absent:
        matrix[row, 2 * leaf : 2 * leaf + 2] = 0
    nothing = None if keep_none else torch.zeros(2, dtype=torch.float64)
    assert_close(jac.gram(), matrix @ matrix.T)
    assert_close(jac[0][1], nothing)
    assert_close(jac.combine([1, 0, 1]), [*(matrix[0] + matrix[2]).split(2)[:3], nothing])


def test_structure_dtypes_and_strides_are_kept():
    def tree(memory_format):
        conv = torch.randn(2, 3, 4, 5).to(memory_format=memory_format)
        return {"z": conv, "a": (torch.randn(3, 2).half().T, torch.arange(2), "text")}

    first, second = tree(torch.channels_last), tree(torch.contiguous_format)
    jac = gs.Jacobian.from_grads({"a": first, "b": second})
    total = jac.combine([1, 1])
    assert list(total) == ["z", "a"]
    assert_close(total, {"z": first["z"] + second["z"], "a": (first["a"][0] + second["a"][0], None, None)})
    assert (total["z"].stride(), total["a"][0].stride()) == (first["z"].stride(), (1, 2))
    product = (first["z"].double() * second["z"]).sum() + (first["a"][0].double() * second["a"][0]).sum()
    assert_close(jac.gram()[0, 1], product)


def test_sparse_gradients_are_made_dense():
    assert_close(of_matrix([torch.eye(2).to_sparse(), torch.eye(2)]).combine([1, 1]), 2 * torch.eye(2))


def test_weights_by_name_read_as_a_transforms_do():
    rows = dict(zip(["lm.ce", "lm.z", "cls"], torch.eye(3), strict=True))
    jac = gs.Jacobian.from_grads({**rows, "bad": torch.full((3,), math.nan)})
    assert jac.combine({"lm": 2, "lm.z": 5, "bad": 0}).tolist() == [2, 5, 1]


@pytest.mark.parametrize(
    "weights", [[1], 1.0, torch.tensor(1.0), torch.ones(2, 1), [1, "2"], {0: torch.ones(2)}]
)
def test_bad_weights_are_refused(weights):
    with pytest.raises(gs.UsageError, match="weight"):
        of_matrix(torch.eye(2)).combine(weights)


def test_the_result_shares_no_memory_with_the_rows():
    matrix = torch.ones(1, 3)
    of_matrix(matrix).combine([1]).zero_()
    assert matrix.tolist() == [[1, 1, 1]]


def test_nothing_is_read_on_the_host():
    jac = in_one_buffer(torch.empty(3, 9, device="meta"), [(4,), (3,), (2,)], absent=[(1, 2)])
    results = [*jac.combine(jac.norms()), *jac.combine([1, 2, torch.tensor(3)]), jac.cosines()]
    assert all(result.is_meta for result in results)


def test_rows_with_a_graph_stay_differentiable():
    def through_jacobian(matrix):
        jac = in_one_buffer(matrix, [(2,), (2, 2)])
        return flat(jac.combine([2, matrix[0, 0]])).square().sum() + jac[1][0].sum() + jac.cosines()[0, 1]

    def direct(matrix):
        total = 2 * matrix[0] + matrix[0, 0] * matrix[1]
        return total.square().sum() + matrix[1, :2].sum() + torch.cosine_similarity(*matrix, dim=0)

    matrix = torch.randn(2, 6, dtype=torch.float64, requires_grad=True)
    (expected,) = torch.autograd.grad(direct(matrix), matrix)
    assert_close(torch.autograd.grad(through_jacobian(matrix), matrix)[0], expected)
    assert_close(torch.func.grad(through_jacobian)(matrix), expected)


def test_no_rows():
    leaves, structure = flatten({"w": torch.ones(2)})
    jac = gs.Jacobian({}, structure, [Spec.of(leaves[0])])
    assert (jac.names, jac.gram().shape, jac.cosines().shape) == ((), (0, 0), (0, 0))
    assert_close(jac.combine([]), {"w": torch.zeros(2)})
    assert "norm" in repr(jac)


def test_it_prints_as_a_table():
    rows = torch.tensor([[3.0, 4], [-1, 0], [0, 0]])
    jac = gs.Jacobian.from_grads(dict(zip(["<b>", "depth", "idle"], rows, strict=True)))
    assert repr(jac).splitlines()[1:] == [
        "loss   norm     <b>   depth   idle",
        "<b>       5   1.000  -0.600  0.000",
        "depth     1  -0.600   1.000  0.000",
        "idle      0   0.000   0.000  0.000",
    ]
    page = jac._repr_html_()
    assert (page.count("&lt;b&gt;"), page.count("<b>"), page.count(">-0.600<")) == (2, 0, 2)
