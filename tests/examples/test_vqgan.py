"""The step of the VQGAN notebook equals plain autograd in one process, buffers included."""

import nbformat
import pytest
import torch
from torch.nn import functional as F

from tests.examples.common import EXAMPLES, assert_ranks_match
from tests.reference import module_grads, randn

CELLS = nbformat.read(EXAMPLES.parent / "notebooks" / "6_vqgan.ipynb", as_version=4).cells
DEFINITIONS = "\n".join([cell.source for cell in CELLS if cell.cell_type == "code"][:2])


def build():
    """The notebook's names, and its two networks in float64."""
    names = {"__name__": "notebook"}
    exec(DEFINITIONS, names)
    torch.manual_seed(0)
    return names, names["Autoencoder"]().double(), names["make_critic"]().double()


def plain_step(autoencoder, critic, real, decay):
    autoencoder.zero_grad()
    for buffer in autoencoder.buffers():
        buffer *= decay
    fake, commitment = autoencoder(real)
    frozen = {name: x.clone() for name, x in critic.state_dict().items()}
    on_fake = torch.func.functional_call(critic, frozen, torch.cat([real, fake]))[len(real) :]
    losses = {"pixels": F.mse_loss(fake, real), "commitment": commitment, "critic": -on_fake.mean()}
    of_pixels, of_critic = (
        torch.autograd.grad(losses[name], autoencoder.last.weight, retain_graph=True)[0].norm()
        for name in ("pixels", "critic")
    )
    weight = of_pixels / (of_critic + 1e-4)
    (losses["pixels"] + 0.25 * commitment + 0.5 * weight * losses["critic"]).backward()

    critic.zero_grad()
    on_real, on_fake = critic(torch.cat([real, fake.detach()])).chunk(2)
    (F.relu(1 - on_real) + F.relu(1 + on_fake)).mean().backward()
    networks = {"autoencoder": autoencoder, "critic": critic}
    grads = {name: module_grads(network) for name, network in networks.items()}
    return losses | {"weight": weight}, grads, {name: dict(x.named_buffers()) for name, x in networks.items()}


@pytest.mark.parametrize("shards", [(7, 2), (4, 1, 3)])
def test_three_steps_equal_one_process(ranks, shards):
    batches = randn(3, sum(shards), 1, 8, 8).tanh()

    def work(world):
        names, *networks = build()
        params, state, step = names["make_step"](*networks)
        for real in batches:
            values, grads, state = step(params, state, real.split(shards)[world.rank])
        return values, grads, state

    names, *networks = build()
    expected = [plain_step(*networks, real, names["DECAY"]) for real in batches][-1]
    assert_ranks_match(ranks(len(shards), work), expected)
