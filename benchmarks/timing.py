"""Time one row's two candidates, interleaved, and print its cells. `run.py` starts this under torchrun."""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from rows import ROWS

import gradsync as gs
from gradsync._transport import transport

TURN = 0.1  # Seconds that a candidate runs before the other takes over.


def seconds_a_step(step, steps, device):
    """The slowest rank's mean over `steps` steps."""
    if dist.is_initialized():
        dist.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    elapsed = torch.tensor(time.perf_counter() - start, device=device)
    if dist.is_initialized():
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return float(elapsed) / steps


def compare(contest, device, seconds):
    """Pairs of step times, gradsync's and the baseline's, from adjacent turns in alternating order."""
    (ours, our_grads), (theirs, their_grads) = contest(device)
    ours(), theirs()
    found = gs.replicate(our_grads())
    for name, expected in gs.replicate(their_grads()).items():
        tolerance = 2e-3 * float(expected.abs().max()) + 1e-9
        torch.testing.assert_close(found[name], expected, rtol=0, atol=tolerance, msg=f"{name} differs")
    warm = [seconds_a_step(step, 3, device) for step in (ours, theirs) * 2][-2:]
    steps = max(1, round(TURN / max(warm)))
    pairs = []
    for turn in range(max(2, round(seconds / (steps * sum(warm))))):
        times = {
            step: seconds_a_step(step, steps, device) for step in ((ours, theirs), (theirs, ours))[turn % 2]
        }
        pairs.append((times[ours], times[theirs]))
    return pairs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--plain-gloo", action="store_true")
    args = parser.parse_args()
    if args.plain_gloo:
        dist.init_process_group("gloo")
        transport._SECONDS_TO_POLL = 0
    world = gs.init(device=args.device)
    torch.manual_seed(world.rank)
    pairs = compare(ROWS[args.row].contest, world.device, args.seconds)
    low, median, high = statistics.quantiles([ours / theirs for ours, theirs in pairs])
    times = [f"{1000 * statistics.median(column):.1f} ms" for column in zip(*pairs, strict=True)]
    if world.is_main:
        print(" | ".join([*times, f"{median:.2f}", f"{low:.2f}-{high:.2f}"]))


if __name__ == "__main__":
    main()
