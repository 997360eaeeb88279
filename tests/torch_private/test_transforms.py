import pytest
import torch
from torch.autograd import forward_ad

from gradsync._torch.func import is_wrapper
from gradsync._torch.transforms import OutsideTransforms, is_forward_mode, plain_value


def test_outside_transforms_tensors_are_plain_and_no_mode_applies():
    def fn(x):
        with torch.device("meta"), OutsideTransforms():
            value = torch.zeros(()).add_(plain_value(x))
        assert (is_wrapper(value), value.requires_grad, float(value)) == (False, False, 3)
        assert is_wrapper(torch.zeros(()))
        return x

    torch.func.grad(torch.func.grad(fn))(torch.tensor(3.0))


def test_a_batched_tensor_has_no_plain_value():
    seen = []
    torch.vmap(torch.func.grad(lambda x: (seen.append(plain_value(x)), x)[1]))(torch.ones(2))
    assert seen == [None]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_is_forward_mode():
    seen = [is_forward_mode()]
    torch.func.jvp(lambda x: (seen.append(is_forward_mode()), x)[1], (torch.ones(()),), (torch.ones(()),))
    with forward_ad.dual_level():
        seen.append(is_forward_mode())
    assert seen == [False, True, True]
