import math

import pytest
import torch

import gradsync as gs

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def awkward(device):
    floats = {str(dtype): torch.randn(3, 5, dtype=dtype).to(device) for dtype in DTYPES}
    return floats | {
        "conjugate": torch.randn(3, dtype=torch.complex64).to(device).conj(),
        "channels_last": torch.randn(2, 3, 4, 5).to(device, memory_format=torch.channels_last),
        "scalar": torch.tensor(2.0, device=device),
        "empty": torch.ones(0, 3, device=device),
    }


def exact_norm(tensors):
    return math.sqrt(sum(abs(x) ** 2 for tensor in tensors for x in tensor.flatten().tolist()))


@pytest.mark.parametrize("device", DEVICES)
def test_norm_and_clip_of_an_awkward_tree(device):
    floats = awkward(device)
    kept = {name: leaf.clone() for name, leaf in floats.items()}
    others = [None, torch.tensor([100]), "text", 7.0]
    norm = exact_norm(floats.values())
    assert gs.global_norm((floats, others)).item() == pytest.approx(norm, rel=1e-6)

    clipped, passed = gs.clip_by_global_norm((floats, others), 2)
    assert all(new is old for new, old in zip(passed, others, strict=True))
    assert list(clipped) == list(floats)
    for name, leaf in floats.items():
        torch.testing.assert_close(clipped[name], kept[name] * (2 / norm), check_stride=True)
        assert torch.equal(leaf, kept[name])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("max_norm", [0, 0.1, 1e3, math.inf])
def test_clipping_gives_torchs_bits(max_norm, device):
    model = torch.nn.Linear(4, 3, device=device)
    model(torch.randn(5, 4, device=device)).square().sum().backward()
    grads = [param.grad.clone() for param in model.parameters()]
    assert gs.global_norm(grads) == torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    for ours, param in zip(gs.clip_by_global_norm(grads, max_norm), model.parameters(), strict=True):
        assert torch.equal(ours, param.grad)


@pytest.mark.parametrize("device", DEVICES)
def test_half_precision_neither_overflows_nor_underflows(device):
    grads = [torch.full((5000,), 60000.0, dtype=torch.float16, device=device)] * 2
    assert gs.global_norm(grads).item() == pytest.approx(6e6, rel=1e-5)
    assert gs.all_finite(grads)
    assert gs.clip_by_global_norm(grads, 0.1)[0][0].item() == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_one_bad_entry_is_found_and_survives_clipping(bad, dtype, device):
    for position in (0, 500, 1000):
        leaf = torch.ones(1001, dtype=dtype, device=device)
        tree = [awkward(device), leaf, None]
        assert gs.all_finite(tree)
        (leaf.imag if dtype.is_complex else leaf)[position] = bad
        assert not gs.all_finite(tree)
        assert not gs.all_finite(gs.clip_by_global_norm(tree, 1))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_largest_numbers_are_finite(dtype, device):
    largest = torch.finfo(dtype).max * (1 + 1j if dtype.is_complex else 1)
    assert gs.all_finite(torch.tensor([largest] * 3, dtype=dtype, device=device))


@pytest.mark.parametrize("tree", [None, {}, [None, torch.ones(0)]])
def test_a_tree_without_numbers(tree):
    assert gs.global_norm(tree) == 0
    assert gs.all_finite(tree)
    assert type(gs.clip_by_global_norm(tree, 1)) is type(tree)


def test_a_sparse_leaf_counts_as_its_dense_form():
    table = torch.nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1, 1, 3])).sum().backward()
    assert gs.global_norm(table.weight.grad).item() == pytest.approx(math.sqrt(10))
    assert gs.all_finite(table.weight.grad)
    assert gs.clip_by_global_norm(table.weight.grad, 1).to_dense().norm().item() == pytest.approx(1)


@pytest.mark.parametrize("without", ["nothing", "torch.float16"])
def test_nothing_is_read_on_the_host(without):
    tree = {name: leaf for name, leaf in awkward("meta").items() if name != without}
    assert gs.global_norm(tree).is_meta
    finite = gs.all_finite(tree)
    assert (finite.is_meta, finite.shape, finite.dtype) == (True, (), torch.bool)
    for name, leaf in gs.clip_by_global_norm(tree, 1).items():
        assert (leaf.is_meta, leaf.dtype, leaf.stride()) == (True, tree[name].dtype, tree[name].stride())


def test_a_loss_may_use_the_norm_and_the_clip():
    x, y = (torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(lambda *leaves: gs.global_norm(leaves), (x, y))
    assert torch.autograd.gradcheck(lambda *leaves: gs.clip_by_global_norm(leaves, 0.1), (x, y))
    torch.testing.assert_close(torch.func.grad(gs.global_norm)(x.detach()), x / x.norm())


def test_the_order_of_a_dicts_keys_changes_no_bit():
    tree = {f"leaf {n}": torch.randn(7, dtype=DTYPES[n % 3]) * 1.2**n for n in range(40)}
    norm, clipped = gs.global_norm(tree), gs.clip_by_global_norm(tree, 1)
    for _ in range(20):
        shuffled = {f"leaf {n}": tree[f"leaf {n}"] for n in torch.randperm(40).tolist()}
        assert gs.global_norm(shuffled) == norm
        torch.testing.assert_close(gs.clip_by_global_norm(shuffled, 1), clipped, rtol=0, atol=0)


def test_bad_input():
    for max_norm in (-1, math.nan, None):
        with pytest.raises(gs.UsageError, match=f"max_norm is {max_norm}"):
            gs.clip_by_global_norm([torch.ones(1)], max_norm)
    model = torch.nn.Linear(1, 1)
    for hidden in (model, model.parameters()):
        with pytest.raises(gs.UsageError, match="pytree of tensors"):
            gs.global_norm(hidden)
