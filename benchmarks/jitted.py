"""The contests of `gs.jit`: a whole step with clipping and AdamW. They report Adam's first moment.

As a script it prints the time of such a step's first call, with an empty cache of the compiler's and again
with the full one:

    python benchmarks/jitted.py
"""

import os
import subprocess
import sys
import tempfile
import time

import contests
import models
import torch

import gradsync as gs

RATE = 1e-4


def jitted_training(model, batch):
    params, bind = contests.as_function(model, as_module=False)
    gradient = gs.value_and_grad(lambda p, batch: models.squared_error(bind(p), batch))
    opt = gs.optimizer(torch.optim.AdamW, lr=RATE)

    @gs.jit
    def train(params, state, batch):
        value, grads = gradient(params, batch)
        return *opt.step(params, gs.clip_by_global_norm(grads, 1.0), state, donate=True), value

    loop = [params, opt.init(params)]

    def step():
        loop[:] = train(*loop, batch)[:2]

    return step, lambda: {name: state["exp_avg"] for name, state in loop[1].items()}


def against_ddp(device, size):
    ours, theirs, x = contests.stacks(device, *size)
    wrapped, named = torch.compile(contests.ddp(theirs)), dict(theirs.named_parameters())
    adamw = torch.optim.AdamW(named.values(), lr=RATE, fused=True)

    def step():
        adamw.zero_grad()
        models.squared_error(wrapped, x).backward()
        torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
        adamw.step()

    return jitted_training(ours, x), (step, lambda: {n: adamw.state[p]["exp_avg"] for n, p in named.items()})


def against_jax(device, size):
    """In a world of one, on one core. Both sides write their results into the memory of their arguments."""
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    import jax
    import optax

    ours, _, x = contests.stacks(device, *size)
    params = {name: jax.numpy.array(p.detach().numpy().copy()) for name, p in ours.named_parameters()}
    opt = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE, weight_decay=0.01))

    def loss(params, x):
        h = x
        for layer in range(size[0]):
            weight, bias = params[f"{2 * layer}.weight"], params[f"{2 * layer}.bias"]
            h = (jax.nn.relu(h) if layer else h) @ weight.T + bias
        return ((h - x) ** 2).mean()

    def train(params, state, x):
        value, grads = jax.value_and_grad(loss)(params, x)
        updates, state = opt.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    jitted, batch = jax.jit(train, donate_argnums=(0, 1)), jax.numpy.asarray(x.numpy())
    loop = [params, opt.init(params)]

    def step():
        *loop[:], value = jitted(*loop, batch)
        value.block_until_ready()

    def moments():
        return {name: torch.tensor(mean.tolist()) for name, mean in loop[1][1][0].mu.items()}

    return jitted_training(ours, x), (step, moments)


def main():
    if sys.argv[1:] == ["--once"]:
        step, _ = jitted_training(models.mlp([64] * 25), torch.randn(64, 64))
        start = time.perf_counter()
        step()
        print(f"{time.perf_counter() - start:.1f} s")
        return
    with tempfile.TemporaryDirectory() as cache:
        env = {"OMP_NUM_THREADS": "1", **os.environ, "TORCHINDUCTOR_CACHE_DIR": cache}
        for title in ("cold", "cached"):
            print(f"The first call of 24 layers of width 64, {title}: ", end="", flush=True)
            subprocess.run([sys.executable, __file__, "--once"], env=env, check=True, timeout=900)


if __name__ == "__main__":
    main()
