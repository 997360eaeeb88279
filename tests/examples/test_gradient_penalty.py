"""Gradient penalty: equal to three forward-and-backward passes in one process, buffers included."""

import pytest
import torch
from torch import nn

from examples import gradient_penalty
from tests.examples.common import assert_ranks_match, changes, run_forked


def plain_training(generator, critic, batches):
    g_opt = torch.optim.Adam(generator.parameters(), lr=3e-3, betas=(0.5, 0.9))
    c_opt = torch.optim.Adam(critic.parameters(), lr=3e-2, betas=(0.5, 0.9))
    history = []
    for real, noise, mix in batches:
        fake = generator(noise).detach()
        c_opt.zero_grad()
        on_real = -critic(real).mean()
        on_real.backward()
        on_fake = critic(fake).mean()
        on_fake.backward()
        mixed = torch.lerp(fake, real, mix[:, None]).requires_grad_()
        [slope] = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        (10 * penalty).backward()
        c_opt.step()

        g_opt.zero_grad()
        (-critic(generator(noise)).mean()).backward()
        g_opt.step()
        history.append({"real": on_real, "fake": on_fake, "penalty": penalty})
    return history


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    "norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm], ids=["hook", "parametrization"]
)
def test_training_equals_one_process(ranks, size, norm):
    batches = [[x.double() for x in gradient_penalty.make_batch("cpu")] for _ in range(4)]

    def outcome(train):
        torch.manual_seed(1)  # A parametrized module cannot be pickled, so each process builds its own.
        generator, critic = (network.double() for network in gradient_penalty.make_networks(norm))
        return train(generator, critic, batches), generator.state_dict(), critic.state_dict()

    results = ranks(size, lambda world: outcome(gradient_penalty.train))
    assert any(name.endswith("_u") for name in results[0][2])
    assert_ranks_match(results, outcome(plain_training))


def test_the_script_learns_on_ranks(jobs):
    [(before, after)] = changes(run_forked(jobs, "gradient_penalty"))
    assert after < 0.5 * before
