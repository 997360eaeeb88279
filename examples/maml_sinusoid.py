"""MAML on few-shot sine regression, with the inner steps taken by `opt.step`.

Finn, Abbeel and Levine, "Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks",
arXiv 1703.03400.
"""

import argparse
import itertools
import math

import torch

import gradsync as gs

WIDTHS, SHOTS, TASKS, TEST_TASKS = (1, 40, 40, 1), 5, 25, 2000
TEST_STEPS = (1, 5, 10)


def initial_layers():
    return [
        (
            torch.nn.init.trunc_normal_(torch.empty(inputs, outputs), 0, 0.01, -0.02, 0.02),
            torch.zeros(outputs),
        )
        for inputs, outputs in itertools.pairwise(WIDTHS)
    ]


def draw_tasks(count, shots, queries):
    """For each of `count` sine waves, the points to adapt on and the points to be scored on."""
    amplitude, phase = 0.1 + 4.9 * torch.rand(count, 1, 1), math.pi * torch.rand(count, 1, 1)
    x = 10 * torch.rand(count, shots + queries, 1) - 5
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


def meta_train(inner, steps, shots):
    def meta_loss(layers, tasks):
        errors = adapted_errors(layers, tasks, inner, steps=1)
        return gs.Mean(errors.sum(), len(errors))

    layers, meta_grad = initial_layers(), gs.grad(meta_loss, engine="autograd")
    opt = gs.optimizer(torch.optim.Adam, lr=1e-3, fused=True)
    opt_state = opt.init(layers)
    for _ in range(steps):
        grads = meta_grad(layers, gs.shard(draw_tasks(TASKS, shots, shots)))
        layers, opt_state = opt.step(layers, grads, opt_state, donate=True)
    return layers


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=70_000)
    parser.add_argument("--inner-rate", type=float, default=1e-3)
    parser.add_argument("--train-shots", type=int, default=SHOTS)
    parser.add_argument("--seed", type=int, default=0)
    args, world = parser.parse_args(), gs.init(device="cpu")
    torch.manual_seed(args.seed)  # Every rank draws the same tasks, and takes its share.
    inner, tasks = gs.optimizer(torch.optim.SGD, lr=args.inner_rate), draw_tasks(TEST_TASKS, SHOTS, 100)
    layers = meta_train(inner, args.steps, args.train_shots)
    if world.is_main:
        print("steps  error  95% interval")
        for steps in TEST_STEPS:
            errors = adapted_errors(layers, tasks, inner, steps)
            print(f"{steps:5} {errors.mean():6.3f}  ±{1.96 * errors.std() / math.sqrt(TEST_TASKS):.3f}")


if __name__ == "__main__":
    main()
