import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.overrides import TorchFunctionMode

from gradsync._torch.functions import apply


class Product(torch.autograd.Function):
    """`x * y`, whose slopes are doubled so that a test can tell that they were used."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, y, _):
        return x * y

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.save_for_forward(*inputs[:2])

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        return 2 * g * y, 2 * g * x, None

    @staticmethod
    def jvp(ctx, of_x, of_y, _):
        x, y = ctx.saved_tensors
        return 2 * (of_x * y + of_y * x)


def by_autograd(f):
    return lambda x: torch.autograd.grad(f(x := x.clone().requires_grad_()), x)[0]


def without_grad(f):
    return lambda x: x * torch.no_grad()(f)(x)


TRANSFORMS = {
    "autograd": lambda f: by_autograd(lambda x: f(x, x)),
    "grad": lambda f: grad(lambda x: f(x, x)),
    "an outer tensor": lambda f: grad(lambda y: grad(lambda x: f(x.sin(), y).square())(y)),
    "autograd outside": lambda f: by_autograd(lambda y: grad(lambda x: f(x, y).square())(y)),
    "no_grad between": lambda f: grad(without_grad(grad(lambda x: f(x, x).square()))),
    "no_grad inside": lambda f: grad(grad(without_grad(lambda x: f(x, x)))),
    "jvp outside": lambda f: lambda x: jvp(grad(lambda x: f(x, x).square()), (x,), (x,))[1],
    "vmap outside": lambda f: lambda x: vmap(grad(lambda x: f(x, x)))(x[None]),
    "vmap inside": lambda f: grad(lambda x: vmap(f)(x[None], x[None]).sum()),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_apply_equals_torchs(transform):
    ours, torchs = (
        transform(lambda x, y: apply(Product, x, y, "")),
        transform(lambda x, y: Product.apply(x, y, "")),
    )
    assert ours(torch.tensor(3.0)) == torchs(torch.tensor(3.0))


def test_a_function_mode_can_swap_the_arguments():
    class Swap(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*(args[1] if x is constant else x for x in args)) if func is apply else func(*args)

    def fn(x):
        with Swap():
            return apply(Product, x, constant, "")

    constant = torch.tensor(5.0)
    assert grad(fn)(torch.tensor(3.0)) == 2 * (3 + 3)
