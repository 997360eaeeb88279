"""Burgers' equation as a physics-informed network: the example of ConFIG (arXiv 2408.11104).

    u_t + u u_x = (0.01 / pi) u_xx,   u(x, 0) = -sin(pi x),   u(-1, t) = u(1, t) = 0

    python examples/burgers_pinn.py              # the published length
    python examples/burgers_pinn.py --steps 10   # little more than the compilation

The residual, the initial condition and the boundary condition are three losses whose gradients conflict.
"""

import argparse
import functools
import itertools
import math

import torch
from torch import nn

import gradsync as gs

VISCOSITY = 0.01 / math.pi
NAMES = ("boundary", "initial", "residual")


def init_layers():
    return [
        (nn.init.xavier_normal_(torch.empty(outputs, inputs)), torch.full((outputs,), 0.001))
        for inputs, outputs in itertools.pairwise([2, 50, 50, 50, 50, 50, 1])
    ]


def field(layers, x, t):
    hidden = torch.stack([x, t], -1)
    for layer in layers[:-1]:
        hidden = torch.tanh(nn.functional.linear(hidden, *layer))
    return nn.functional.linear(hidden, *layers[-1]).squeeze(-1)


def sample():
    """Fresh (x, t) points for each loss, by Latin hypercube sampling."""

    def spread(count):
        return (torch.randperm(count) + torch.rand(count)) / count

    return {
        "boundary": (torch.tensor([-1.0, 1.0]).repeat(25), spread(50)),
        "initial": (2 * spread(50) - 1, torch.zeros(50)),
        "residual": (2 * spread(2000) - 1, spread(2000)),
    }


def error(name, u, x, t):
    """How far the field `u` is from the condition called `name`, at each point."""
    if name == "boundary":
        return u(x, t)
    if name == "initial":
        return u(x, t) + torch.sin(math.pi * x)

    def slopes(x):
        value, pull = torch.func.vjp(u, x, t)
        u_x, u_t = pull(torch.ones_like(value))
        return u_x.sum(), u_t + value * u_x

    u_xx, transport = torch.func.grad(slopes, has_aux=True)(x)
    return transport - VISCOSITY * u_xx


def losses(layers, points):
    u = functools.partial(field, layers)
    return {name: error(name, u, x, t).square().mean() for name, (x, t) in points.items()}


def true_field(x, t):
    """The Cole-Hopf solution at the points `x` and the time `t`, by the trapezoid rule."""
    z = torch.linspace(-14, 14, 1401, dtype=torch.float64)
    angles = math.pi * (x.double()[:, None] - math.sqrt(4 * VISCOSITY * t) * z)
    shares = torch.softmax(-(z**2) - angles.cos() / (2 * math.pi * VISCOSITY), dim=1)
    return -(shares * angles.sin()).sum(1)


def train(method, steps, seed):
    """The best and the last mean squared error against the true field, measured every tenth step."""
    torch.manual_seed(seed)
    params = init_layers()
    xs, ts = torch.linspace(-1 + 1 / 256, 1 - 1 / 256, 256), torch.linspace(0, 1, 100)
    grid = torch.meshgrid(xs, ts, indexing="xy")
    truth = torch.stack([true_field(xs, t) for t in ts.tolist()])

    summed, jacobian = gs.grad(losses), gs.value_and_jacobian(losses)
    momenta = gs.rules.MConFIG()
    rule_state = momenta.init(NAMES)
    opt = (
        gs.optimizer(torch.optim.SGD, lr=5e-4)
        if method == "M-ConFIG"
        else gs.optimizer(torch.optim.Adam, lr=1e-4)
    )

    @gs.jit
    def step(params, opt_state, rule_state, points):
        if method == "sum":
            grads = summed(params, points)
        elif method == "ConFIG":
            grads = gs.rules.config(jacobian(params, points)[1])
        else:
            grads, rule_state = momenta.step(jacobian(params, points)[1], rule_state)
        return *opt.step(params, grads, opt_state), rule_state

    opt_state, errors = opt.init(params), []
    for number in range(1, steps + 1):
        points, turn = sample(), NAMES[number % 3]
        chosen = {turn: points[turn]} if method == "M-ConFIG" else points
        params, opt_state, rule_state = step(params, opt_state, rule_state, chosen)
        if number % 10 == 0 or number == steps:
            errors.append((field(params, *grid) - truth).square().mean().item())
    return min(errors), errors[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print(f"{'method':10}{'best MSE':>10}{'last MSE':>10}")
    for method in ("sum", "ConFIG", "M-ConFIG"):
        best, last = train(method, args.steps, args.seed)
        print(f"{method:10}{best:10.2e}{last:10.2e}", flush=True)


if __name__ == "__main__":
    main()
