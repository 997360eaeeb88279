"""SimCLR on handwritten digits: features learned without labels, then scored by a linear probe.

    python examples/simclr.py
    torchrun --standalone --nproc-per-node 2 examples/simclr.py

Each image is distorted twice, and each view must pick out its partner among the views of all ranks. BatchNorm
is synced, since a rank's own statistics would tell the network which views come from the same rank. The batch
is encoded in checkpointed chunks, so that only one chunk's activations are alive at a time.

Chen, Kornblith, Norouzi and Hinton, "A Simple Framework for Contrastive Learning of Visual Representations".
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import trange

import gradsync as gs

STEPS = 200
BATCH = 192  # Images over all ranks.
CHUNKS = 2
TEMPERATURE = 0.5
FEW_LABELS = 50


def make_model():
    encoder = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU()),
    )
    return nn.Sequential(encoder, nn.Linear(64, 32))


def distort(images):
    """Turn, stretch and move each image a little, and add noise."""
    jitter = torch.randn(len(images), 2, 3, device=images.device)
    warps = torch.eye(2, 3, device=images.device) + 0.12 * jitter
    moved = F.grid_sample(images, F.affine_grid(warps, images.shape, False), align_corners=False)
    return moved + 0.1 * torch.randn_like(moved)


def contrastive_loss(embeddings):
    """Rows 0 and 1 are two views of one image, rows 2 and 3 of the next, and so on."""
    unit, rows = F.normalize(embeddings), torch.arange(len(embeddings), device=embeddings.device)
    similarities = (unit @ unit.T / TEMPERATURE).masked_fill(rows == rows[:, None], -torch.inf)
    return F.cross_entropy(similarities, rows ^ 1)


def make_step(apply, **options):
    def loss(params, state, pairs):
        embeddings = []
        for chunk in pairs.tensor_split(CHUNKS):  # Every rank has as many chunks, however few its rows.
            embedded, state = gs.checkpoint(apply, params, state, chunk.flatten(0, 1))
            embeddings.append(embedded)
        return contrastive_loss(gs.all_gather(torch.cat(embeddings))), state

    return gs.value_and_grad(loss, has_state=True, **options)


def train(model, images, world):
    params, state, apply = gs.functional_with_state(model.train())
    step = make_step(apply)
    opt = gs.optimizer(torch.optim.AdamW, lr=1e-2, fused=True)
    opt_state = opt.init(params)
    batches = torch.Generator().manual_seed(0)  # The ranks draw the same batch, and each takes its shard.
    for number in trange(STEPS, disable=not world.is_main):
        mine = gs.shard(images[torch.randperm(len(images), generator=batches)[:BATCH]])
        (_, state), grads = step(params, state, torch.stack([distort(mine), distort(mine)], dim=1))
        params, opt_state = opt.step(params, grads, opt_state, lr_scale=1 - number / STEPS)
    gs.assign_params(model, params, state)


@torch.no_grad()
def probe(encoder, images, labels, test_images, test_labels):
    """The test accuracy of a linear classifier on the frozen features, with few labels and with all."""
    features, test_features = (encoder.eval()(x).cpu() for x in (images, test_images))
    spread = features.std()  # The classifier is regularised, so the scale of its input matters.
    return [
        LogisticRegression(max_iter=1000)
        .fit(features[:count] / spread, labels[:count])
        .score(test_features / spread, test_labels)
        for count in (FEW_LABELS, len(labels))
    ]


def main():
    world = gs.init()
    # With one seed, every rank would distort its images in the same ways, and the batch would be less varied.
    torch.manual_seed(world.rank)
    digits = load_digits()
    pixels = torch.tensor(digits.images / 16, dtype=torch.float32, device=world.device).unsqueeze(1)
    images, test_images, labels, test_labels = train_test_split(pixels, digits.target, random_state=0)

    model = gs.sync_batchnorm(gs.broadcast(make_model().to(world.device)))
    before = probe(model[0], images, labels, test_images, test_labels)
    train(model, images, world)
    after = probe(model[0], images, labels, test_images, test_labels)
    gs.check_replicas(model)
    if world.is_main:
        for count, untrained, trained in zip((FEW_LABELS, len(labels)), before, after, strict=True):
            print(f"linear-probe accuracy with {count} labels: {untrained:.3f} -> {trained:.3f}")


if __name__ == "__main__":
    main()
