"""MAML on few-shot sine regression, with the inner steps taken by `opt.step`.

Finn, Abbeel and Levine, "Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks",
arXiv 1703.03400. The defaults are those of its section 5.1, and of the authors' code where that is silent.
"""

import argparse
import itertools
import math

import numpy as np
import torch

import gradsync as gs

WIDTHS, TASKS, TRAIN_SHOTS = (1, 40, 40, 1), 25, 10
TEST_TASKS, TEST_SHOTS, TEST_STEPS = 600, 5, (1, 5, 10)
DIVERGED = 100  # Predicting zero has a squared error of at most 25.


def initial_layers():
    return [
        (
            torch.nn.init.trunc_normal_(torch.empty(inputs, outputs), 0, 0.01, -0.02, 0.02),
            torch.zeros(outputs),
        )
        for inputs, outputs in itertools.pairwise(WIDTHS)
    ]


def draw_tasks(rng, count, shots):
    """For each of `count` sine waves, `shots` points to adapt on and as many to be scored on."""
    uniform = torch.from_numpy(rng.random((count, 2 + 2 * shots, 1))).float()
    amplitude, phase, x = 0.1 + 4.9 * uniform[:, :1], math.pi * uniform[:, 1:2], 10 * uniform[:, 2:] - 5
    y = amplitude * torch.sin(x - phase)
    return (x[:, :shots], y[:, :shots]), (x[:, shots:], y[:, shots:])


def error(layers, points):
    x, y = points
    for weight, bias in layers[:-1]:
        x = torch.relu(x @ weight + bias)
    weight, bias = layers[-1]
    return (x @ weight + bias - y).square().mean()


def adapted_errors(layers, tasks, inner, steps):
    """Each task's error after `steps` steps of `inner` from `layers`."""

    def one_task(support, query):
        adapted, state = layers, inner.init(layers)
        for _ in range(steps):
            adapted, state = inner.step(adapted, torch.func.grad(error)(adapted, support), state)
        return error(adapted, query)

    return torch.vmap(one_task)(*tasks)


def meta_train(inner, steps, rng):
    def meta_loss(layers, tasks):
        errors = adapted_errors(layers, tasks, inner, steps=1)
        return gs.Mean(errors.sum(), len(errors))

    opt = gs.optimizer(torch.optim.Adam, lr=1e-3)

    @gs.jit
    def meta_step(layers, opt_state, tasks):
        return opt.step(layers, gs.grad(meta_loss)(layers, tasks), opt_state, donate=True)

    layers = initial_layers()
    opt_state = opt.init(layers)
    for _ in range(steps):
        layers, opt_state = meta_step(layers, opt_state, gs.shard(draw_tasks(rng, TASKS, TRAIN_SHOTS)))
    return layers


def report(layers, inner):
    # This generator and seed give the waves and points that the authors' code tests on.
    tasks = draw_tasks(np.random.RandomState(1), TEST_TASKS, TEST_SHOTS)
    print("steps  mean error  median  diverged waves")
    for steps in TEST_STEPS:
        errors = adapted_errors(layers, tasks, inner, steps)
        errors = errors.masked_fill(errors.isnan(), math.inf)  # A wave that overflows can end as NaN.
        print(f"{steps:5} {errors.mean():11.3g} {errors.median():7.3f} {(errors > DIVERGED).sum():15}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=70_000)
    parser.add_argument("--inner-rate", type=float, default=0.01)
    parser.add_argument("--seed", type=int, default=0)
    args, world = parser.parse_args(), gs.init(device="cpu")
    torch.manual_seed(args.seed)
    # Every rank draws the same tasks, and takes its share.
    rng = np.random.default_rng(args.seed)
    inner = gs.optimizer(torch.optim.SGD, lr=args.inner_rate)
    layers = meta_train(inner, args.steps, rng)
    if world.is_main:
        report(layers, inner)


if __name__ == "__main__":
    main()
