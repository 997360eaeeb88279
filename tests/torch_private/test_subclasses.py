"""Each private torch name in `gradsync._torch.subclasses` still means what it meant."""

import torch

from gradsync._torch.modules import flag_as_parameter
from gradsync._torch.subclasses import (
    CAST,
    NO_TORCH_FUNCTION,
    bypassing_subclasses,
    is_view,
    strided_without_memory,
    without_memory,
    written_arguments,
)


def test_a_tensor_without_memory_has_traits_and_sees_operators():
    class Hollow(torch.Tensor):
        __torch_function__ = NO_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return torch.tensor(7)

    x = without_memory(Hollow, torch.Size([2**40]), torch.float16, torch.device("cpu"))
    assert (x.shape, x.dtype, x.is_cpu, type(x.sum()), x.sum()) == (
        (2**40,),
        torch.half,
        True,
        torch.Tensor,
        7,
    )


def test_bypassing_subclasses():
    class Kept(torch.Tensor):
        pass

    x = torch.ones(2).as_subclass(Kept)
    assert type(x + 1) is Kept
    with bypassing_subclasses():
        assert type(x + 1) is torch.Tensor


def test_views_and_written_arguments_are_read_from_an_operator():
    aten, x, y = torch.ops.aten, torch.ones(2), torch.ones(2)
    assert all(map(is_view, [aten.t.default, aten.detach.default, aten.split.Tensor]))
    assert not any(map(is_view, [aten.reshape.default, aten.t_.default, CAST]))
    assert written_arguments(aten.add.Tensor, (x, y), {}) == []
    assert written_arguments(aten.add.out, (x, x), {"out": y})[0] is y
    assert written_arguments(aten._foreach_zero_.default, ([x, y],), {})[1] is y


def test_a_tensor_without_memory_keeps_its_strides_and_is_no_inference_tensor():
    class Empty(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    with torch.inference_mode():
        x = strided_without_memory(Empty, torch.empty(4, 3, device="meta").T[1:], torch.device("cpu"))
    assert (x.stride(), x.storage_offset(), x.is_inference()) == ((1, 3), 1, False)
    assert isinstance(flag_as_parameter(x), torch.nn.Parameter)
