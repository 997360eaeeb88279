"""WGAN-GP on the ring of eight Gaussians.

    python examples/wgan_ring.py
    torchrun --standalone --nproc-per-node 2 examples/wgan_ring.py --seed 1

It ends with the share of samples within three standard deviations of each mode: 12.4% for the data itself.
"""

import argparse

import torch
from torch import nn
from tqdm import trange

import gradsync as gs

ANGLES = torch.arange(8) * torch.pi / 4
MODES = 2 * torch.stack([ANGLES.cos(), ANGLES.sin()], dim=1)
SPREAD = 0.05
LATENT = 4
STEPS = 1200
BATCH = 256  # Over all ranks.


def mlp(inputs, outputs, width=64):
    hidden = [layer for n in (inputs, width, width) for layer in (nn.Linear(n, width), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def train(world, seed):
    """Returns the trained generator."""
    torch.manual_seed(seed * world.size + world.rank)  # Each rank draws its own data.
    generator = gs.broadcast(mlp(LATENT, 2).to(world.device))
    critic = gs.broadcast(mlp(2, 1).to(world.device))
    g_params, generate = gs.functional(generator)
    c_params, score = gs.functional(critic)

    def critic_losses(params, g_params, real, noise):
        fake = generate(g_params, noise)
        return {
            "gap": score(params, fake).mean() - score(params, real).mean(),
            "penalty": gs.penalties.wgan_gp(lambda x: score(params, x), real, fake),
        }

    def generator_loss(params, c_params, noise):
        return -score(c_params, generate(params, noise)).mean()

    critic_grad, generator_grad = gs.grad(critic_losses, weights={"penalty": 0.1}), gs.grad(generator_loss)
    opt = gs.optimizer(torch.optim.Adam, lr=3e-3, betas=(0.5, 0.9), fused=True)

    @gs.jit
    def step(g_params, g_opt, c_params, c_opt, real, c_noise, g_noise, decay):
        grads = critic_grad(c_params, g_params, real, c_noise)
        # One critic step at three times the rate takes the place of the usual five steps.
        c_params, c_opt = opt.step(c_params, grads, c_opt, lr_scale=3 * decay)
        grads = generator_grad(g_params, c_params, g_noise)
        return *opt.step(g_params, grads, g_opt, lr_scale=decay), c_params, c_opt

    state = g_params, opt.init(g_params), c_params, opt.init(c_params)
    centres = gs.shard(MODES.repeat(BATCH // 8, 1)).to(world.device)
    for number in trange(STEPS, disable=not world.is_main):
        real = centres + SPREAD * torch.randn_like(centres)
        noise = torch.randn(2, len(real), LATENT, device=world.device)
        state = step(*state, real, *noise, 1 - number / STEPS)
    gs.assign_params(generator, state[0])
    return generator


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    world = gs.init()
    generator = train(world, parser.parse_args().seed)
    gs.check_replicas(generator)
    samples = generator(torch.randn(10_000, LATENT, device=world.device)).cpu()
    shares = (torch.cdist(samples, MODES) < 3 * SPREAD).float().mean(dim=0)
    if world.is_main:
        print("share of samples at each mode:", *(f"{share:.1%}" for share in shares))


if __name__ == "__main__":
    main()
