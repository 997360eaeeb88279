"""Training that survives the loss of a rank: an atomic checkpoint, and torchrun's restarts.

    torchrun --standalone --nproc-per-node=2 --max-restarts=1 examples/resume.py run --kill-at 25

The last rank is killed at step 25. torchrun starts all ranks again; they go on from step 20, and end with
the same bits as a run that nothing disturbed. The checkpoint also resumes on another number of ranks.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
from torch import nn

import gradsync as gs

SAVE_EVERY = 10


def make_batch(number, device):
    """The global batch of a step. It depends on the step's number alone, so there is no loader to restore."""
    x = torch.randn(30, 4, generator=torch.Generator().manual_seed(number)).to(device)
    return {"x": x, "y": x.sin().sum(1, keepdim=True)}


def train(path, steps, kill_at=None):
    world = gs.init()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
    params, apply = gs.functional(gs.broadcast(model.to(world.device)))
    opt = gs.optimizer(torch.optim.AdamW, lr=2e-2)
    opt_state, start = opt.init(params), 0

    if path.exists():
        params, opt_state, start = gs.load(path, (params, opt_state, start))
        if world.is_main:
            print(f"resuming from step {start}", flush=True)

    @gs.value_and_grad
    def step(params, batch):
        errors = (apply(params, batch["x"]) - batch["y"]).square()
        return gs.Mean(errors.sum(), len(errors))

    for number in range(start, steps):
        if number == kill_at and world.rank == world.size - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        loss, grads = step(params, gs.shard(make_batch(number, world.device)))
        params, opt_state = opt.step(params, grads, opt_state, lr_scale=min(1, (number + 1) / 15))
        done = number + 1
        if done % SAVE_EVERY == 0 or done == steps:
            gs.save(path, (params, opt_state, done))  # Whenever a rank dies, `path` holds a whole save.
            if world.is_main:
                print(f"step {done}: loss {loss:.4f}", flush=True)
    return params, opt_state


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path, help="the folder to resume from, and to save to")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--kill-at", type=int, help="kill the last rank at this step, on the first attempt")
    args = parser.parse_args()
    is_first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    train(args.checkpoint, args.steps, args.kill_at if is_first_attempt else None)
