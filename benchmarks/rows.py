"""The timed rows of the table."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import bare
import batchnorm
import contests
import jitted
import optimizers
import sharding
import torch


class Row(NamedTuple):
    title: str
    baseline: str
    contest: Callable
    has_slow_link: bool = False
    is_cpu_only: bool = False
    needs: str | None = None
    """An optional package."""
    ranks: int = 2


# The layers, their width, and the rows of a rank's batch.
DEEP, WIDE = (24, 64, 64), (4, 2048, 32)
deep = partial(contests.stack, size=DEEP)
by_hand = partial(bare.contest, size=DEEP)
sharded = partial(contests.stack_training, size=(12, 1024, 32), fused=True, clips=False, is_sharded=True)
by_block = partial(sharding.beside_fsdp, size=(12, 1024, 32))
BY_HAND, TORCHJD = "eager double backward, flat all-reduce", "TorchJD, reduced by hand"
COUNTED = "DDP, counts reduced by hand"
SLOW = {"has_slow_link": True, "is_cpu_only": True}

ROWS = {
    "transformer-module": Row(
        "Transformer, as a module", "DDP", partial(contests.transformer, as_module=True)
    ),
    "transformer": Row("The same, as a tree", "DDP", partial(contests.transformer, as_module=False)),
    "adamw": Row("The same with AdamW, `donate=True`", "DDP with AdamW", contests.transformer_training),
    "deep-module": Row("24 layers of width 64, as a module", "DDP", partial(deep, as_module=True)),
    "deep-module-fused": Row(
        "The same with clipping and fused AdamW",
        "DDP, `clip_grad_norm_`, fused AdamW",
        partial(contests.stack_training, size=DEEP, fused=True, as_module=True),
    ),
    "deep": Row("The same gradient, as a tree", "DDP", deep),
    "deep-autograd": Row('The same, `engine="autograd"`', "DDP", partial(deep, engine="autograd")),
    "deep-compiled": Row(
        "The same, compiled", "DDP under `torch.compile`", partial(deep, wrap=torch.compile, compile=True)
    ),
    "deep-jax": Row(
        "The same, compiled, `sync=False`",
        "`jax.jit`",
        partial(contests.against_jax, size=DEEP),
        is_cpu_only=True,
        needs="jax",
    ),
    "jit": Row(
        "The tree with clipping and AdamW, `gs.jit`",
        "DDP under `torch.compile`, `clip_grad_norm_`, fused AdamW",
        partial(jitted.against_ddp, size=DEEP),
    ),
    "jit-jax": Row(
        "The same in a world of one",
        "`jax.jit` with Optax",
        partial(jitted.against_jax, size=DEEP),
        is_cpu_only=True,
        needs="optax",
        ranks=1,
    ),
    "deep-fused": Row(
        "The tree with clipping and fused AdamW, `donate=True`",
        "DDP, `clip_grad_norm_`, fused AdamW",
        partial(contests.stack_training, size=DEEP, fused=True),
    ),
    "deep-adamw": Row(
        "The same with clipping and default AdamW",
        "DDP, `clip_grad_norm_`, default AdamW",
        partial(contests.stack_training, size=DEEP, fused=None),
    ),
    "bare": Row("The 24 layers by hand, with `torch.func.vjp` and no checks", "DDP", by_hand),
    "bare-autograd": Row("The same with plain autograd", "DDP", partial(by_hand, uses_vjp=False)),
    "bare-fused": Row(
        "The same with `torch.func.vjp`, clipping and fused AdamW",
        "DDP, `clip_grad_norm_`, fused AdamW",
        partial(by_hand, trains=True),
    ),
    "bfloat16": Row(
        "AdamW's step alone, 12 layers of width 1024 in bfloat16",
        "AdamW in float32",
        partial(optimizers.in_bfloat16, size=(12, 1024), fused=None),
    ),
    "bfloat16-fused": Row(
        "The same, fused",
        "fused AdamW in float32",
        partial(optimizers.in_bfloat16, size=(12, 1024), fused=True),
    ),
    "wide": Row("4 layers of width 2048", "DDP", partial(contests.stack, size=WIDE)),
    "tasks-module": Row(
        "12 tasks, each with its own count, as a module",
        COUNTED,
        partial(contests.counted_tasks, as_module=True),
    ),
    "tasks": Row("The same, as a tree", COUNTED, partial(contests.counted_tasks, as_module=False)),
    "stopped": Row(
        "Two losses, one stopped tag", "two backward passes, flat all-reduce", contests.stopped_tag
    ),
    "critic": Row("WGAN-GP critic, compiled", BY_HAND, contests.critic),
    "pinn": Row("PINN, compiled", BY_HAND, contests.pinn),
    "upgrad": Row("Four losses, UPGrad", TORCHJD, partial(contests.upgrad, is_masked=False), needs="torchjd"),
    "upgrad-masked": Row(
        "The same with masks", TORCHJD, partial(contests.upgrad, is_masked=True), needs="torchjd"
    ),
    "batchnorm": Row("Convolutional net, synced BatchNorm", "DDP, BatchNorm by hand", batchnorm.contest),
    "sharded": Row("12 layers of width 1024, sharded, fused AdamW", "DDP", sharded),
    "sharded-fsdp": Row("The same", "FSDP2", partial(sharded, uses_fsdp=True)),
    "blocks": Row("The same as a module, a block at a time", "FSDP2", by_block),
    "blocks-slow": Row("The same, slow link", "FSDP2", by_block, **SLOW),
    "blocks-growth": Row(
        "160 blocks of width 512", "ten steps of 16 blocks", partial(sharding.growth, size=(16, 512, 32))
    ),
    "blocks-tiny": Row(
        "100 layers of width 64, a distributed module, fused AdamW",
        "The same, not distributed",
        partial(sharding.beside_whole, size=(100, 64, 64)),
    ),
    "sharded-tiny": Row(
        "The same as a tree",
        "The same, not distributed",
        partial(sharding.tree_beside_whole, size=(100, 64, 64)),
    ),
    "slow": Row(
        "12 layers of width 1024, slow link",
        "DDP, best bucket size",
        partial(contests.overlap, size=(12, 1024, 256), overlaps=False),
        **SLOW,
    ),
    "slow-overlap": Row(
        "The same, `overlap=True`",
        "DDP, best bucket size",
        partial(contests.overlap, size=(12, 1024, 256), overlaps=True),
        **SLOW,
    ),
    "slow-upgrad": Row(
        "Four losses, UPGrad, sharded, slow link", "The same, not sharded", contests.sharded_upgrad, **SLOW
    ),
}
