"""`gs.all_gather` of plain values and of tensors of different widths, and what it sends."""

import io
import threading

import pytest
import torch
from torch.nn.functional import pad

import gradsync as gs
from gradsync._guard.channel import Channel
from tests.reference import assert_exact, assert_same_bits, plain_grad, randn, refused


def test_plain_values_beside_tensors(ranks):
    def rows(numbers):
        return {
            "ids": torch.tensor(numbers, dtype=torch.int64),
            "texts": ["é" * n for n in numbers],
            "names": tuple(map(str, numbers)),
            "pair": ([{"tokens": [n] * n, "score": None} for n in numbers], [n / 2 for n in numbers]),
            "absent": None,
        }

    expected = rows([0, 1, 2])
    for result in ranks(3, lambda world: gs.all_gather(rows([[0, 1], [], [2]][world.rank]))):
        assert result.pop("ids").tolist() == [0, 1, 2]
        assert result == {name: leaf for name, leaf in expected.items() if name != "ids"}


def test_strings_inside_a_checkpointed_loss(ranks, engine):
    def work(world):
        def block(w):
            return (w * len("".join(gs.all_gather(["ab" * (world.rank + 1)])))).square()

        return gs.grad(lambda w: gs.checkpoint(block, w), engine=engine)(torch.ones(()))

    assert ranks(2, work) == [2 * 6**2] * 2


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.complex64, torch.int8])
def test_pad_fills_every_later_dimension(ranks, dtype):
    shapes = [(2, 1, 3), (0, 9, 9), (1, 2, 2)]
    parts = [(torch.randn(shape) * 9).to(dtype) for shape in shapes]
    expected = torch.full((3, 2, 3), -1, dtype=dtype)
    expected[:2, :1], expected[2:, :, :2] = parts[0], parts[2]
    assert_same_bits([expected, *ranks(3, lambda world: gs.all_gather(parts[world.rank], pad=-1))])


def test_the_bits_arrive_unchanged(ranks):
    x = torch.tensor([[-0.0, torch.inf], [torch.nan, 1e-45]]).T
    for result in ranks(2, lambda world: gs.all_gather(gs.shard(x))):
        assert torch.equal(result.view(torch.int32), x.view(torch.int32))


def test_no_rank_has_rows(ranks):
    def work(world):
        w = torch.ones(2, requires_grad=True)
        rows = gs.all_gather(torch.ones(0, 2) * w)
        rows.sum().backward()
        return rows.shape, w.grad.tolist()

    assert ranks(2, work) == [((0, 2), [0, 0])] * 2


@pytest.mark.parametrize("second_order", [False, True])
def test_gradients_through_padded_real_and_complex_rows(ranks, engine, second_order):
    params, parts = {"w": randn(), "v": randn()}, [randn(2, 3), randn(0, 1), randn(3, 2)]

    def loss(p, x, gather):
        def value(x):
            real, spun = gather(((x * p["w"]).sin(), (x * p["v"] * 1j).exp()))
            return (real * spun.real + spun.imag).logsumexp(0).square().sum()

        return torch.func.grad(value)(x).square().sum() if second_order else value(x)

    def work(world):
        step = gs.grad(
            lambda p: loss(p, parts[world.rank], lambda t: gs.all_gather(t, pad=0.5)), engine=engine
        )
        return step(params)

    def padded(rows):
        return [torch.cat([x[:6].view(2, 3), pad(x[6:].view(3, 2), (0, 1), value=0.5)]) for x in rows]

    # Each rank's inner gradient is that of the sum of all three ranks' values, and the outer loss is a mean.
    factor, x = 3**2 / 3 if second_order else 1, torch.cat([part.flatten() for part in parts])
    assert_exact(ranks(3, work), [plain_grad(lambda p: factor * loss(p, x, padded), params)] * 3)


def test_rows_are_sent_once_and_new_numbers_of_them_need_no_handshake(ranks):
    def work(world):
        step = gs.grad(lambda w, rows: gs.all_gather(torch.ones(rows, 1024) * w).square().mean())
        sent, waits = [], []

        def spy(patch, owner, name, note):
            original = getattr(owner, name)
            patch.setattr(owner, name, lambda self, *args: (note(*args), original(self, *args))[1])

        with pytest.MonkeyPatch.context() as patch:
            spy(patch, Channel, "_shake_hands", lambda *args: waits.append("for the ranks"))
            spy(patch, Channel, "check_pending", lambda: waits.append("for the device"))
            for rows in range(1, 7):
                step(torch.ones(()), rows + world.rank)
            assert "for the ranks" in waits
            waits.clear()
            for name in "all_reduce", "all_gather", "reduce_scatter":
                spy(patch, Channel, f"start_{name}", lambda flat, name=name: sent.append((name, flat.nbytes)))
            for rows in 20, 9:
                step(torch.ones(()), rows)
        return [(name, size // 4096) for name, size in sent if size >= 4096], waits

    large = [("all_gather", 20), ("reduce_scatter", 40), ("all_gather", 9), ("reduce_scatter", 18)]
    assert ranks(2, work) == [(large, [])] * 2


def test_different_widths_name_pad_and_leave_the_ranks_in_step(ranks):
    def work(world):
        ids = torch.ones(1, 2 + world.rank, dtype=torch.int64)
        with pytest.raises(gs.MismatchError, match=r"'ids'.*\[2\] on rank 0, \[3\] on rank 1.*`pad=0`"):
            gs.all_gather({"ids": ids})
        with refused("pad=-100", "'keep'", "bool"):
            gs.all_gather({"ids": ids, "keep": ids > 0}, pad=-100)
        with pytest.raises(gs.MismatchError, match=r"the kind of the tree.*plain values on rank 1"):
            gs.all_gather(["text"] if world.rank else ids)
        return gs.all_gather(ids > 0, pad=False).tolist()

    assert ranks(2, work) == [[[True, True, False], [True, True, True]]] * 2


def test_bad_arguments():
    with refused("pad='x'", "one number"):
        gs.all_gather(torch.ones(1), pad="x")
    with refused("cannot pickle", "'locks'"):
        gs.all_gather({"locks": [threading.Lock()]})


def test_results_are_contiguous_and_can_be_saved(ranks):
    def work(world):
        gathered, file = gs.all_gather([torch.ones(1, 3), torch.full((1,), world.rank)]), io.BytesIO()
        assert all(x.is_contiguous() for x in gathered)
        torch.save(gathered, file)
        return torch.load(io.BytesIO(file.getvalue()))

    assert_same_bits([[torch.ones(2, 3), torch.arange(2)], *ranks(2, work)])


@pytest.mark.usefixtures("fake_world")
def test_a_gather_and_its_backward_pass_read_nothing_from_the_device(engine):
    x = torch.ones(4, 3, device="meta")
    assert gs.grad(lambda w: gs.all_gather((x * w, x.long()))[0].sum(), engine=engine)(x[0]).is_meta
