"""Compare gradsync with its baselines, and print a Markdown table. It starts its own ranks.

python benchmarks/run.py [--device cuda] [row ...]
"""

import argparse
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import memory
from rows import ROWS

HERE = Path(__file__).parent
# The loopback of a new network namespace, which nothing else can reach, throttled to 2 Gbit/s.
THROTTLE = "ip link set lo up && tc qdisc add dev lo root tbf rate 2gbit burst 512kb latency 500ms"
# glibc then returns each freed block of a megabyte or more at once, so resident memory is memory in use.
UNCACHED = {"MALLOC_MMAP_THRESHOLD_": str(2**20)}
IN_NAMESPACE = ["unshare", "--net", "--map-root-user", "sh", "-c", f'{THROTTLE} && exec "$@"', "sh"]


def torchrun(script, *args, ranks=2, prefix=(), env=None, seconds):
    """Run a script of this folder on `ranks` local ranks, and return what it prints."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*prefix, *launcher, f"--nproc-per-node={ranks}", str(HERE / script), *map(str, args)]
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **os.environ, **(env or {})}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        finally:
            process.terminate()  # Unlike a kill, this lets torchrun end its workers.
    if process.returncode:
        sys.exit(f"{script} failed for {' '.join(map(str, args))}")
    return output.strip()


def reason_to_skip(row, device):
    if row.needs and importlib.util.find_spec(row.needs) is None:
        return f"{row.needs} is not installed"
    if row.is_cpu_only and device != "cpu":
        return "it runs on CPUs only"
    if (
        row.has_slow_link
        and subprocess.run(f"unshare -nr sh -c '{THROTTLE}'", shell=True, capture_output=True).returncode
    ):
        return "no throttled network namespace can be made"
    return None


def show(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    names = [*ROWS, *memory.ROWS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="row", help=f"from {', '.join(names)}")
    parser.add_argument("--device", default="cpu", help="cpu for gloo, cuda for NCCL")
    parser.add_argument("--seconds", type=float, default=20, help="how long to time each row")
    parser.add_argument("--plain-gloo", action="store_true", help="do without polling and SCHED_BATCH")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(names):
        parser.error(f"no such row: {', '.join(unknown)}")

    if timed := [name for name in args.rows or names if name in ROWS]:
        show("Step", "Baseline", "gradsync", "Baseline's", "Ratio", "Quartiles")
        show("---", "---", *["--:"] * 4)
    options = [
        f"--device={args.device}",
        f"--seconds={args.seconds}",
        *(["--plain-gloo"] if args.plain_gloo else []),
    ]
    for name in timed:
        row = ROWS[name]
        if reason := reason_to_skip(row, args.device):
            show(row.title, row.baseline, f"skipped: {reason}", "", "", "")
        else:
            prefix = IN_NAMESPACE if row.has_slow_link else ()
            cells = torchrun(
                "timing.py", name, *options, ranks=row.ranks, prefix=prefix, seconds=900 + 2 * args.seconds
            )
            show(row.title, row.baseline, cells)

    if weighed := [name for name in args.rows or names if name in memory.ROWS]:
        print()
        show("Peak memory, in units of the parameters' bytes", "Ranks", "In use", "Resident")
        show("---", "--:", "--:", "--:")
    for name in weighed:
        row = memory.ROWS[name]
        arguments = "memory.py", name, f"--device={args.device}"
        peaks = [torchrun(*arguments, ranks=row.ranks, env=env, seconds=900) for env in (UNCACHED, None)]
        show(row.title, str(row.ranks), *peaks)


if __name__ == "__main__":
    main()
