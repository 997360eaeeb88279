"""Check gradsync on this machine's GPUs, or on its CPU if it has none."""

import argparse
import sys

import torch

from gpu_check import benchmark, cuda_tests, features, transport
from gpu_check.runner import Check, Setting, format_table, run_all

SECONDS = 450  # With Python's start and the imports, the command stays under eight minutes.


def all_checks(gpus):
    """The quick checks come first, so that the slow ones get all the time that is left."""
    device = "cuda" if gpus else "cpu"
    one = Setting(device, 1, "nccl" if gpus else "gloo")
    sharing = Setting(device, 2, "gloo")
    two = Setting(device, 2, "nccl") if gpus > 1 else sharing
    # gloo copies through the host, so on a GPU its steps always wait.
    queued = [one] if gpus == 1 else [one, two]
    on_both = [
        transport.collectives,
        features.engines,
        features.checkpoints,
        features.float16,
        features.lstm,
        features.synced_batchnorm,
        features.collectives_in_a_loss,
        features.overlap,
        features.sharding,
        features.blocks,
        features.local_experts,
        features.save_and_resume,
        features.init_and_gathered,
        features.all_to_all,
    ]
    checks = [Check(fn, setting) for fn in on_both for setting in (one, two)]
    if two != sharing:
        checks += [Check(transport.collectives, sharing), Check(features.engines, sharing)]
    checks += [Check(transport.drifted_replica, two)]
    never_waiting = [
        features.module_as_the_parameters,
        features.steady_step_never_waits,
        features.blocks_never_wait,
    ]
    checks += [Check(fn, setting) for fn in never_waiting for setting in queued]
    checks += [Check(features.jitted_step, setting, seconds=180) for setting in (queued if gpus else [one])]
    checks += [Check(benchmark.speed_beside_ddp, setting) for setting in (one, two)]
    tests = [cuda_tests.step_tests, cuda_tests.optimizer_tests, cuda_tests.compiled_step_test]
    return checks + [Check(fn, Setting(device), seconds=180) for fn in tests]


def main():
    parser = argparse.ArgumentParser(prog="python -m gpu_check", description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the checks whose name has one of these")
    words = parser.parse_args().words
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    checks = [check for check in all_checks(gpus) if not words or any(word in check.name for word in words)]
    if not checks:
        parser.error(f"no check has any of {words} in its name")
    outcomes = run_all(checks, SECONDS)
    machine = f"{gpus} x {torch.cuda.get_device_name(0)}" if gpus else "the CPU, since there is no GPU"
    print(f"\ntorch {torch.__version__} on {machine}\n\n{format_table(checks, outcomes)}")
    return any(outcome.result == "FAIL" for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(int(main()))
