"""Random trees, graphs and options against the defining formula, computed naively.

grads = sum over losses i of weights[i] * masks[i] * (gradient of global loss i, stop[i] held constant)
"""

import random
from typing import NamedTuple

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import gradsync as gs
from tests.reference import F64, assert_same_bits

QUICK = settings(
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
TAGS = ["s", "t", "u"]
OPS = [
    lambda a, b: a * b.sin(),
    lambda a, b: (a + b).tanh(),
    lambda a, b: a - b.roll(1),
    lambda a, b: a.cos(),
]
TOLERANCE = {F64: 1e-10, torch.complex128: 1e-10, torch.float32: 1e-4, torch.bfloat16: 0.1}


class Loss(NamedTuple):
    node: int
    kind: str
    weight: object
    mask: list | None
    stops: list


class Case(NamedTuple):
    leaves: list
    shape: object  # The parameter tree, with a leaf's position in its place.
    graph: list
    losses: dict
    pieces: list  # For each rank and piece: a row of data, and each loss's count, or None if it is absent.
    options: dict


def fill(shape, leaves):
    if isinstance(shape, int):
        return leaves[shape]
    if isinstance(shape, dict):
        return {key: fill(part, leaves) for key, part in shape.items()}
    return type(shape)(fill(part, leaves) for part in shape)


def spill(shape, tree):
    """The inverse of `fill`, by position."""
    if isinstance(shape, int):
        return {shape: tree}
    assert type(tree) is type(shape)
    keys = shape if isinstance(shape, dict) else range(len(shape))
    return {position: leaf for key in keys for position, leaf in spill(shape[key], tree[key]).items()}


def nest(rng, positions):
    if len(positions) == 1 and rng.random() < 0.7:
        return positions[0]
    cut = rng.randint(1, len(positions))
    parts = [nest(rng, part) for part in (positions[:cut], positions[cut:]) if part]
    return rng.choice([list, tuple, lambda parts: dict(zip("za", parts, strict=False))])(parts)


@st.composite
def cases(draw, size):
    rng = random.Random(draw(st.integers(0, 2**32)))
    generator = torch.Generator().manual_seed(rng.randrange(2**32))
    dtypes = draw(st.lists(st.sampled_from([F64, F64, *TOLERANCE]), min_size=1, max_size=4))
    leaves = [
        torch.randn(rng.choice([(), (3,), (3, 2)]), dtype=dtype, generator=generator).t() for dtype in dtypes
    ]
    graph, nodes = [], len(leaves)
    for _ in range(draw(st.integers(1, 8))):
        graph.append(
            (rng.randrange(len(OPS)), rng.randrange(nodes), rng.randrange(nodes), rng.choice([*TAGS, None]))
        )
        nodes += 1

    def mask_leaf(leaf):
        return rng.choice([True, True, False, -0.5, torch.rand(leaf.shape[-1:], generator=generator) > 0.5])

    masks = [None, None, *([mask_leaf(leaf) for leaf in leaves] for _ in range(2))]
    losses = {
        f"l{index}": Loss(
            rng.randrange(nodes // 2, nodes),
            draw(st.sampled_from(["plain", "plain", "total", "of"])),
            rng.choice([1, 1, 0, -2.5, torch.tensor(0.5)]),
            rng.choice(masks),
            rng.sample(TAGS, rng.randint(0, 2)),
        )
        for index in range(draw(st.integers(1, 4)))
    }
    counts = [None, 0, 1, 7, 2.5, torch.tensor(0), torch.tensor(3)]
    pieces = [
        [
            (torch.randn(3, dtype=F64, generator=generator), {name: rng.choice(counts) for name in losses})
            for _ in range(draw(st.integers(rank == 0, 3)))
        ]
        for rank in range(size)
    ]
    options = {
        "engine": draw(st.sampled_from(["func", "autograd"])),
        "unused": draw(st.sampled_from(["zeros", "none"])),
        "loss_scale": rng.choice([None, 64, gs.LossScale(8.0)]),
        "sync": size > 1 or draw(st.booleans()),
    }
    return Case(leaves, nest(rng, list(range(len(leaves)))), graph, losses, pieces, options)


def forward(case, leaves, x, tag):
    """Every node of the case's graph."""
    reals = [leaf.real - 2 * leaf.imag if leaf.is_complex() else leaf.double() for leaf in leaves]
    nodes = [(leaf * x).reshape(-1, 3).sum(0) for leaf in reals]
    for op, a, b, name in case.graph:
        node = OPS[op](nodes[a], nodes[b])
        nodes.append(tag(node, name) if name else node)
    return nodes


def naive(case):
    """Each loss's global value and its row: one whole forward and backward pass for each loss."""
    values, rows, pieces = {}, {}, [piece for rank in case.pieces for piece in rank]
    for name, loss in case.losses.items():
        leaves = [
            leaf.to(torch.promote_types(leaf.dtype, F64), copy=True).requires_grad_() for leaf in case.leaves
        ]
        total, over = torch.zeros((), dtype=F64), len(pieces) if loss.kind == "plain" else 0
        for x, counts in pieces:
            if counts[name] is None or (loss.kind != "plain" and counts[name] == 0):
                continue
            nodes = forward(
                case, leaves, x, lambda node, tag, loss=loss: node.detach() if tag in loss.stops else node
            )
            total = total + nodes[loss.node].sum() * (counts[name] if loss.kind == "of" else 1)
            over += 0 if loss.kind == "plain" else float(counts[name])
        values[name] = total / (over or 1)
        if isinstance(loss.weight, int) and loss.weight == 0:
            continue
        if values[name].requires_grad:
            values[name].backward()
        pairs = zip(leaves, loss.mask or [True] * len(leaves), strict=True)
        rows[name] = [None if x.grad is None or m is False else x.grad * m * loss.weight for x, m in pairs]
    return {name: value.item() for name, value in values.items()}, rows


def run(case, rank):
    def fn(params, piece):
        (x, counts), leaves = piece, spill(case.shape, params)
        nodes = forward(case, [leaves[i] for i in sorted(leaves)], x, gs.tag)
        gs.tag(gs.tag(gs.tag(x, "s"), "t"), "u")
        forms = {"plain": lambda value, count: value, "total": gs.Mean, "of": gs.Mean.of}
        return {
            name: None if counts[name] is None else forms[loss.kind](nodes[loss.node].sum(), counts[name])
            for name, loss in case.losses.items()
        }

    options = {
        "weights": {name: loss.weight for name, loss in case.losses.items()},
        "masks": {name: fill(case.shape, loss.mask) for name, loss in case.losses.items() if loss.mask},
        "stop": {name: loss.stops for name, loss in case.losses.items()},
        **case.options,
    }
    args = fill(case.shape, case.leaves), gs.Microbatches(case.pieces[rank])
    values, grads = gs.value_and_grad(fn, **options)(*args)
    _, jac = gs.value_and_jacobian(fn, **options)(*args)
    return values, spill(case.shape, grads), {name: spill(case.shape, jac[name]) for name in jac.names}


def check(case, result):
    (values, grads, jacobian), (expected_values, rows) = result, naive(case)
    is_wide = any(leaf.dtype in (F64, torch.complex128) for leaf in case.leaves)
    for name, value in expected_values.items():
        assert abs(float(values[name]) - value) < (1e-10 if is_wide else 1e-4)
    assert jacobian.keys() == rows.keys()
    for actual, summed in [(grads, rows.values()), *((jacobian[name], [row]) for name, row in rows.items())]:
        for position, leaf in enumerate(case.leaves):
            parts, grad = [row[position] for row in summed if row[position] is not None], actual[position]
            if not parts and case.options["unused"] == "none":
                assert grad is None
                continue
            assert (grad.dtype, grad.stride()) == (leaf.dtype, leaf.stride())
            error = (grad - sum(parts)).abs().max()
            assert error <= TOLERANCE[leaf.dtype] * (1 + sum(part.abs().max() for part in parts))


@settings(QUICK, max_examples=300)
@given(cases(1))
def test_one_process(case):
    check(case, run(case, 0))


@settings(QUICK, max_examples=10)
@given(st.lists(cases(3), min_size=8, max_size=8))
def test_three_ranks(ranks, batch):
    by_rank = ranks(3, lambda world: [run(case, world.rank) for case in batch])
    assert_same_bits(by_rank)
    for case, result in zip(batch, by_rank[0], strict=True):
        check(case, result)
