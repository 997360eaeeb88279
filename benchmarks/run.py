"""Time gradsync against its baselines, interleaved in one run, and print a Markdown table.

torchrun --standalone --nproc-per-node 2 benchmarks/run.py [--device cuda] [row ...]
"""

import argparse
import gc
import statistics
import time

import contests
import models
import torch
import torch.distributed as dist

import gradsync as gs
from gradsync._transport import transport

TURN = 0.1  # Seconds that a candidate runs before the other takes over.


def seconds_a_step(step, steps, device):
    """The slowest rank's mean over `steps` steps."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    elapsed = torch.tensor(time.perf_counter() - start, device=device)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return float(elapsed) / steps


def compare(contest, device, seconds):
    """Pairs of step times, gradsync's and the baseline's, from adjacent turns in alternating order."""
    (ours, our_grads), (theirs, their_grads) = contest(device)
    ours(), theirs()
    for name, expected in their_grads().items():
        tolerance = 2e-3 * float(expected.abs().max()) + 1e-9
        torch.testing.assert_close(our_grads()[name], expected, rtol=0, atol=tolerance, msg=f"{name} differs")
    warm = [seconds_a_step(step, 3, device) for step in (ours, theirs) * 2][-2:]
    steps = max(1, round(TURN / max(warm)))
    pairs = []
    for turn in range(max(2, round(seconds / (steps * sum(warm))))):
        times = {
            step: seconds_a_step(step, steps, device) for step in ((ours, theirs), (theirs, ours))[turn % 2]
        }
        pairs.append((times[ours], times[theirs]))
    return pairs


def peak_bytes(make_step, device):
    """The most tensor memory alive at once while the transformer is built and takes four steps."""

    def train():
        torch.manual_seed(0)
        step, _ = make_step(
            models.language_model().to(device), models.next_token_loss, contests.tokens(device)
        )
        for _ in range(4):
            step()

    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        train()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        train()
        gc.collect()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return int(changes.cumsum(0).max())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="row", help=f"from {', '.join(contests.ROWS)} and memory")
    parser.add_argument("--device", default="cpu", help="cpu for gloo, cuda for NCCL")
    parser.add_argument("--seconds", type=float, default=40, help="how long to time each row")
    parser.add_argument("--no-polling", action="store_true", help="block on gloo, as the baselines do")
    args = parser.parse_args()
    if args.no_polling:
        transport._SECONDS_TO_POLL = 0
    if unknown := set(args.rows) - {*contests.ROWS, "memory"}:
        parser.error(f"no such row: {', '.join(unknown)}")
    world = gs.init(device=args.device)
    if world.size == 1:
        parser.error("run this under torchrun, on two ranks or more")
    torch.manual_seed(world.rank)

    def show(*cells):
        if world.is_main:
            print(f"| {' | '.join(cells)} |", flush=True)

    show("Step", "Baseline", "gradsync", "Baseline's", "Ratio", "Quartiles", "Target")
    show("---", "---", *["--:"] * 5)
    for name, row in contests.ROWS.items():
        if name in args.rows or not args.rows:
            pairs = compare(row.contest, world.device, args.seconds)
            low, median, high = statistics.quantiles([ours / theirs for ours, theirs in pairs])
            times = (f"{1000 * statistics.median(column):.1f} ms" for column in zip(*pairs, strict=True))
            show(
                row.title, row.baseline, *times, f"{median:.2f}", f"{low:.2f}-{high:.2f}", f"{row.target:.2f}"
            )
    if "memory" in args.rows or not args.rows:
        ours, theirs = (
            peak_bytes(make, world.device) for make in (contests.gradsync_step, contests.ddp_step)
        )
        sizes = (f"{size / 2**20:.1f} MiB" for size in (ours, theirs))
        show("Peak memory, transformer", "DDP", *sizes, f"{ours / theirs:.2f}", "", "1.00")


if __name__ == "__main__":
    main()
