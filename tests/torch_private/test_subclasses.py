"""Each private torch name in `gradsync._torch.subclasses` still means what it meant."""

import torch

from gradsync._torch.subclasses import NO_TORCH_FUNCTION, bypassing_subclasses, without_memory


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
