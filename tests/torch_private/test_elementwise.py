"""`only_elementwise` still sees what it must."""

import contextlib

import pytest
import torch

from gradsync._torch.elementwise import NotElementwise, only_elementwise


def test_elementwise_work_and_scalars_pass():
    x, step = torch.ones(3, 2), torch.ones(())
    with only_elementwise():
        y = torch.zeros_like(x).lerp_(x, 0.5).sign_().masked_fill_(x > 1, 0).double()
        torch._foreach_addcmul_([x], [x], [x], value=step.item() + step.numel())
        assert (x.ndim, x.dtype) == (2, torch.float32)
    assert (x + y).tolist() == [[4, 4]] * 3


@pytest.mark.parametrize(
    "work",
    [
        torch.norm,
        torch.randn_like,
        torch.max,
        len,
        lambda x: x.shape,
        lambda x: x.numel(),
        lambda x: x.data_ptr(),
        lambda x: x.T,
        lambda x: x + torch.arange(2),
        lambda x: torch._foreach_norm([x]),
    ],
)
def test_anything_else_is_refused_even_if_the_error_is_caught(work):
    x = torch.ones(3, 2)
    with pytest.raises(NotElementwise), only_elementwise(), contextlib.suppress(NotElementwise):
        work(x)
