"""Split gradsync's step on a CPU into stages, for some rows of the suite, and print a Markdown table.

torchrun --standalone --nproc-per-node 2 benchmarks/stages.py row [row ...]
"""

import argparse
import collections
import time

import models
import torch
from rows import ROWS
from timing import seconds_a_step

import gradsync as gs
from gradsync._autodiff.forward import run as forward_run
from gradsync._guard import channel
from gradsync._wire import grad_buffer

REST = "All else"
STAGES = {
    "Forward pass": [
        (models, "next_token_loss"),
        (models, "squared_error"),
        (torch.nn.Sequential, "forward"),
        (models.LabelledTasks, "forward"),
    ],
    "Backward pass": [(torch.autograd, "grad"), (torch.autograd, "backward")],
    "`torch.func.vjp` itself": [(torch.func, "vjp")],
    "`apply` and its checks": [(gs.Apply, "_call")],
    "Adding to the buffer": [(grad_buffer.GradBuffer, "add")],
    "All-reduce, with the wait for the peer": [
        (channel.Channel, "start_all_reduce"),
        (channel.Pending, "wait"),
    ],
    "`opt.step`": [(gs.Optimizer, "step")],
    REST: [(forward_run.ForwardRun, "_forward")],  # It runs inside vjp, but is no part of it.
}


class Clock:
    """Charges the time to the innermost stage that is running."""

    def __init__(self):
        self.seconds, self._stack, self._last = collections.Counter(), [REST], time.perf_counter()
        self.is_running = False

    def tick(self):
        now = time.perf_counter()
        self.seconds[self._stack[-1]] += now - self._last
        self._last = now

    def timed(self, stage, fn):
        def wrapper(*args, **kwargs):
            if not self.is_running:
                return fn(*args, **kwargs)
            self.tick()
            self._stack.append(stage)
            try:
                return fn(*args, **kwargs)
            finally:
                self.tick()
                self._stack.pop()

        return wrapper


def profile(row, clock, device, seconds):
    """Each stage's mean over the steps and the ranks, in milliseconds."""
    (step, _), _ = ROWS[row].contest(device)
    clock.is_running = False  # A first call that changed the clock would make the step leave torch.func.
    step()
    clock.is_running = True
    steps = 1 + int(seconds / seconds_a_step(step, 3, device))
    clock.tick()
    clock.seconds.clear()
    for _ in range(steps):
        step()
    clock.tick()
    return gs.all_mean({stage: 1000 * clock.seconds[stage] / steps for stage in STAGES})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--seconds", type=float, default=10, help="how long to time each row")
    args = parser.parse_args()
    world, clock = gs.init(device="cpu"), Clock()
    torch.manual_seed(world.rank)
    for stage, places in STAGES.items():
        for owner, name in places:
            setattr(owner, name, clock.timed(stage, getattr(owner, name)))
    columns = [profile(row, clock, world.device, args.seconds) for row in args.rows]
    lines = [["Stage, in ms", *(f"`{row}`" for row in args.rows)], ["---", *["--:"] * len(columns)]]
    lines += [[stage, *(f"{c[stage]:.1f}" if c[stage] else "" for c in columns)] for stage in columns[0]]
    if world.is_main:
        print("\n".join(f"| {' | '.join(cells)} |" for cells in lines))


if __name__ == "__main__":
    main()
