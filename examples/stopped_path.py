"""Two losses from one forward pass, of which only the first may train the attention weights.

    python examples/stopped_path.py
    torchrun --standalone --nproc-per-node 2 examples/stopped_path.py

The pooling is an old-style `autograd.Function`, each loss has parameters of its own, and the first is `None`
where no row has a label. All of it runs in float16, with a loss scale, in micro-batches.
"""

import torch
import torch.nn.functional as F
from torch import nn

import gradsync as gs

UNLABELLED = -100


class Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a_ij, e_ijk):
        ctx.save_for_backward(a_ij, e_ijk)
        return torch.einsum("ij,ijk->ik", a_ij, e_ijk)

    @staticmethod
    def backward(ctx, grad):
        a_ij, e_ijk = (x.to(grad.dtype) for x in ctx.saved_tensors)
        return torch.einsum("ik,ijk->ij", grad, e_ijk), torch.einsum("ik,ij->ijk", grad, a_ij)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(4, 16), nn.Tanh())
        self.attend = nn.Linear(16, 1, bias=False)
        self.classify = nn.Linear(16, 4)
        self.regress = nn.Linear(16, 4)

    def forward(self, x):
        e_ijk = self.encode(x)
        a_ij = self.attend(e_ijk).squeeze(-1).softmax(dim=1)
        pooled = Pool.apply(gs.tag(a_ij, "a_ij"), e_ijk)
        return self.classify(pooled), self.regress(pooled)


def make_step(apply, scale):
    def losses(params, batch):
        x, labels, targets = batch
        labelled = int((labels != UNLABELLED).sum())
        with torch.autocast(x.device.type, torch.float16):
            logits, predictions = apply(params, x)
            return {
                "loss1": gs.Mean.of(F.cross_entropy(logits, labels), labelled) if labelled else None,
                "loss2": gs.Mean.of(F.mse_loss(predictions, targets), len(x)),
            }

    # With unused="none", AdamW leaves the first loss's parameters alone on a step that has no label.
    return gs.value_and_grad(losses, stop={"loss2": "a_ij"}, loss_scale=scale, unused="none")


def train(params, apply, batches):
    opt = gs.optimizer(torch.optim.AdamW, lr=2e-2)
    opt_state, scale, history = opt.init(params), gs.LossScale(), []
    for batch in batches:
        values, grads = make_step(apply, scale)(params, gs.Microbatches.split(gs.shard(batch), 3))
        finite = gs.all_finite(grads)  # The same answer on every rank.
        params, opt_state = opt.step(params, grads, opt_state, skip=~finite)
        scale = scale.update(finite)
        history.append(values)
    return params, scale, history


def make_batch(rows, device):
    """Sets of five points. The target is their mean, and a third have its largest coordinate as a label."""
    x = torch.randn(rows, 5, 4, device=device)
    targets = x.mean(dim=1)
    return x, targets.argmax(dim=1).where(torch.rand(rows, device=device) < 1 / 3, UNLABELLED), targets


def main():
    world = gs.init()
    torch.manual_seed(0)
    params, apply = gs.functional(gs.broadcast(Model().to(world.device)))
    batches = [make_batch(30, world.device) for _ in range(60)]
    params, scale, history = train(params, apply, batches)
    report = gs.verify(make_step(apply, scale), params, batches[-1])  # Does the sync work?
    if world.is_main:
        for name in ("loss1", "loss2"):
            print(f"{name}: {history[0][name]:.3f} -> {history[-1][name]:.3f}")
        print(f"loss scale: {scale.value:.0f}", report, sep="\n")


if __name__ == "__main__":
    main()
