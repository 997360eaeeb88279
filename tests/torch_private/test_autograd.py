"""Each private torch name in `gradsync._torch.autograd` still means what it meant."""

import pytest
import torch
import torch.utils._pytree
import torch.utils.checkpoint

from gradsync._torch.autograd import (
    any_has_hooks,
    bypassing_modes,
    has_accumulation_hooks,
    is_function,
    is_in_function_forward,
    is_reentrant_checkpoint,
    is_running_function,
    is_view_or_cast,
    next_node_number,
    node_number,
    number_of,
    running_node,
    silenced,
    tensor_hooks,
    torch_checkpoints,
    write_count,
    write_counts,
)


def test_write_count():
    x = torch.ones(1)
    assert [write_count(x), write_count(x.add_(1))] == [0, 1]
    with torch.inference_mode():
        assert write_counts([x, torch.ones(1)]) == [1, 0]


def test_node_numbers_and_silencing():
    seen = []

    class Spy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: seen.append(running_node()[1]) or grad)

    x, number = torch.ones((), requires_grad=True), next_node_number()
    y = Spy.apply(x)
    assert (node_number(x), node_number(y)) == (-1, number)
    assert (is_function(y.grad_fn), is_function((x * 2).grad_fn)) == (True, False)
    with silenced([y.grad_fn]):
        assert torch.autograd.grad(y, x, retain_graph=True, allow_unused=True) == (None,)
    assert torch.autograd.grad(y, x) == (1,)
    assert (seen, running_node()) == ([number], None)


def test_refusing_and_allowing_checkpoints():
    def run():
        return torch.utils.checkpoint.checkpoint(
            torch.sin, torch.zeros((), requires_grad=True), use_reentrant=False
        )

    with torch_checkpoints("not here"):
        with torch_checkpoints(None):
            assert run() == 0
        with pytest.raises(RuntimeError, match="not here"):
            run()
    assert run() == 0


def test_node_numbers_and_the_reentrant_checkpoint():
    x, first = torch.zeros((), requires_grad=True), next_node_number()
    y = torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=True)
    node = y.grad_fn
    assert first <= number_of(node) < next_node_number() < number_of(node.next_functions[0][0])
    assert is_reentrant_checkpoint(node)
    assert not is_reentrant_checkpoint(x.sin().grad_fn)


def test_hooks_modes_and_where_a_function_is():
    seen, x = [], torch.ones((), requires_grad=True)

    class Spy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: seen.append(is_in_function_forward()) or x.clone())
        backward = staticmethod(lambda ctx, grad: seen.append(is_running_function()) or grad)

    Spy.apply(x).backward()
    with torch.no_grad():
        assert (seen, is_in_function_forward(), is_running_function()) == ([True, True], False, False)
    assert not any_has_hooks([x])
    x.register_post_accumulate_grad_hook(print)
    assert (any_has_hooks([x]), has_accumulation_hooks(x), tensor_hooks(x)) == (True, True, [])
    x.register_hook(abs)
    assert tensor_hooks(x) == [abs]
    with torch.device("meta"), bypassing_modes():
        assert torch.ones(()).is_cpu


def test_the_node_of_a_transpose_or_a_cast_can_be_called():
    x = torch.ones(2, 3, requires_grad=True)
    for y in [x.t(), x.T, x.transpose(0, 1), x.double()]:
        assert is_view_or_cast(y.grad_fn)
        torch.testing.assert_close(y.grad_fn(y.detach()), x.detach())
    assert not is_view_or_cast(x.sin().grad_fn)
