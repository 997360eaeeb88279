"""Gradient penalties, to use inside a loss.

A critic is a function from a batch to one score a row, such as `lambda x: apply(params, x)`. A stateful one
returns `(scores, new_state)`; pass `has_aux=True` to get the state back. Attention inside a critic runs on
the math backend, since the fused kernels have no second derivative.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradsync._autodiff.inner import inner_grad
from gradsync._errors import UsageError
from gradsync._tree.leaves import widened

__all__ = ["input_grad", "path_length", "r1", "wgan_gp"]


def input_grad(f: Callable[[Tensor], Any], x: Tensor, *, has_aux: bool = False) -> Any:
    """The gradient of `f(x).sum()` with respect to `x`, itself differentiable, in both engines.

    Where rows do not interact, each row of the result is the gradient of that row's output.

    Args:
        f: Returns a tensor, or `(tensor, aux)` with `has_aux`.
        x: A floating tensor.
        has_aux: Return `(gradient, aux)`. `aux` stays differentiable, so it may hold `f`'s own output.

    Example:
        ```python
        def slope(x):
            return gs.penalties.input_grad(torch.sin, x)

        assert gs.penalties.input_grad(slope, torch.tensor([torch.pi / 2])) == -1
        ```
    """
    if not isinstance(x, Tensor) or not (x.is_floating_point() or x.is_complex()):
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise UsageError(
            f"A gradient penalty needs a floating tensor as input, but got {found}. Embed it first."
        )

    def total(x: Tensor) -> tuple[Tensor, Any]:
        with sdpa_kernel(SDPBackend.MATH):
            result = f(x)
        is_pair = isinstance(result, tuple) and len(result) == 2
        output, aux = result if has_aux and is_pair else (result, None)
        if not isinstance(output, Tensor) or has_aux != is_pair:
            raise UsageError(
                f"The critic returned a {type(result).__name__}. It must return a tensor, or "
                "`(tensor, aux)` with `has_aux=True`, as a stateful critic does."
            )
        return widened(output).sum(), aux

    grad, aux = inner_grad(total, x)
    return (grad, aux) if has_aux else grad


def wgan_gp(
    critic: Callable[[Tensor], Any],
    real: Tensor,
    fake: Tensor,
    *,
    mix: Tensor | float | None = None,
    has_aux: bool = False,
) -> Any:
    """The two-sided penalty of WGAN-GP, without its coefficient; give that in `weights`.

        mean over rows of (|grad critic(x)| - 1)^2,   x = mix * real + (1 - mix) * fake

    Args:
        critic: Scores a batch.
        real: A batch of data.
        fake: A batch of samples, of the same shape. Detach it if the generator is being differentiated too.
        mix: A number, or one for each row. By default uniform on [0, 1), from torch's generator.
        has_aux: The critic returns `(scores, aux)`, and this returns `(penalty, aux)`.

    Example:
        ```python
        def penalty(w):
            return gs.penalties.wgan_gp(lambda x: x @ w, torch.randn(4, 2), torch.randn(4, 2))

        assert torch.allclose(gs.grad(penalty)(torch.tensor([3.0, 4.0])), torch.tensor([4.8, 6.4]))
        ```

    Gulrajani et al., "Improved Training of Wasserstein GANs", 2017.
    """
    if real.shape != fake.shape:
        raise UsageError(
            f"real has shape {list(real.shape)} and fake {list(fake.shape)}. Give them one shape."
        )
    if mix is None:
        mix = torch.rand(len(real), dtype=real.dtype, device=real.device)
    if isinstance(mix, Tensor) and mix.ndim == 1:
        mix = mix.reshape(mix.shape[0], *[1] * (real.ndim - 1))
    norms, aux = _gradient_norms(critic, mix * real + (1 - mix) * fake, has_aux)
    penalty = (norms - 1).square().mean()
    return (penalty, aux) if has_aux else penalty


def r1(critic: Callable[[Tensor], Any], real: Tensor, *, has_aux: bool = False) -> Any:
    """The zero-centred penalty on real data. It includes the factor of one half; give gamma in `weights`.

        mean over rows of |grad critic(real)|^2 / 2

    Args:
        critic: Scores a batch.
        real: A batch of data.
        has_aux: The critic returns `(scores, aux)`, and this returns `(penalty, aux)`.

    Example:
        ```python
        penalty = gs.grad(lambda w: gs.penalties.r1(lambda x: x @ w, torch.randn(4, 2)))
        assert torch.allclose(penalty(torch.tensor([3.0, 4.0])), torch.tensor([3.0, 4.0]))
        ```

    Mescheder, Geiger and Nowozin, "Which Training Methods for GANs do actually Converge?", 2018.
    """
    norms, aux = _gradient_norms(critic, real, has_aux)
    penalty = norms.square().mean() / 2
    return (penalty, aux) if has_aux else penalty


def path_length(
    generator: Callable[[Tensor], Any],
    latents: Tensor,
    target: Tensor | float,
    *,
    decay: float = 0.01,
    noise: Tensor | None = None,
    has_aux: bool = False,
) -> Any:
    """StyleGAN2's path-length penalty, and its running target moved on by one step.

        length  = |grad sum(noise * generator(latents))| for each row
        penalty = mean over rows of (length - target)^2
        target' = target + decay * (mean length - target)

    The penalty uses the target from before the update, so ranks need no exchange to agree on it. Keep the
    target in the step's state, which averages it over the ranks.

    Args:
        generator: Maps latents to a batch of outputs.
        latents: `[rows, width]`, or `[rows, layers, width]`, where squared lengths are averaged over layers.
        target: The running mean of the lengths; start it at 0.
        decay: How fast the target moves.
        noise: Like the output. By default standard normal, over the root of the number of pixels.
        has_aux: The generator returns `(output, aux)`, and this returns `(penalty, new_target, aux)`.

    Example:
        ```python
        latents, noise = torch.randn(4, 1), torch.ones(4, 1)
        penalty, target = gs.penalties.path_length(lambda z: 2 * z, latents, 0.0, noise=noise)
        assert penalty == 4 and target == 0.02
        ```

    Karras et al., "Analyzing and Improving the Image Quality of StyleGAN", 2020.
    """

    def probed(latents: Tensor) -> Any:
        result = generator(latents)
        output = result[0] if isinstance(result, tuple) else result
        probe = torch.randn_like(output) / math.prod(output.shape[2:]) ** 0.5 if noise is None else noise
        return (output * probe, *result[1:]) if isinstance(result, tuple) else output * probe

    norms, aux = _gradient_norms(probed, latents, has_aux)
    lengths = norms / math.prod(latents.shape[1:-1]) ** 0.5
    results = (lengths - target).square().mean(), (target + decay * (lengths.mean() - target)).detach()
    return (*results, aux) if has_aux else results


def _gradient_norms(f: Callable[[Tensor], Any], x: Tensor, has_aux: bool) -> tuple[Tensor, Any]:
    """The length of each row's gradient. The norm's own derivative at zero is zero, not NaN."""
    grad, aux = input_grad(f, x, has_aux=True) if has_aux else (input_grad(f, x), None)
    return torch.linalg.vector_norm(widened(grad).unsqueeze(-1).flatten(1), dim=1), aux
