"""JAX-style gradients for PyTorch, synced across ranks with one flat all-reduce and no hooks."""

from gradsync import penalties, plot, rules
from gradsync._autodiff.recompute.checkpoint import checkpoint
from gradsync._autodiff.tags import tag
from gradsync._collectives.all_gather import all_gather
from gradsync._collectives.all_to_all import all_to_all
from gradsync._collectives.data import lockstep, shard
from gradsync._collectives.trees import all_mean, all_sum
from gradsync._errors import (
    GradSyncError,
    GradSyncWarning,
    MismatchError,
    RankLostError,
    ReplicaError,
    UsageError,
)
from gradsync._jacobian.jacobian import Jacobian
from gradsync._jit.api import Jitted, jit
from gradsync._launch.init import init
from gradsync._launch.launch import launch
from gradsync._modules.assign import assign_grads, assign_params
from gradsync._modules.batchnorm import sync_batchnorm
from gradsync._modules.distribute import distribute, replicate
from gradsync._modules.functional import Apply, ApplyWithState, functional, functional_with_state
from gradsync._modules.gathered import gathered
from gradsync._modules.replicas import broadcast, check_replicas, sync_grads
from gradsync._optim.clipping import all_finite, clip_by_global_norm, global_norm
from gradsync._optim.optimizer import Optimizer, optimizer
from gradsync._saving.api import load, save
from gradsync._step.api import evaluate, grad, value_and_grad, value_and_jacobian
from gradsync._step.reports.verify import verify
from gradsync._step.step import Step
from gradsync._transport.world import World
from gradsync._tree.masks import mask
from gradsync._values.loss_scale import LossScale
from gradsync._values.mean import Mean
from gradsync._values.microbatches import Microbatches

__all__ = [
    "Apply",
    "ApplyWithState",
    "GradSyncError",
    "GradSyncWarning",
    "Jacobian",
    "Jitted",
    "LossScale",
    "Mean",
    "Microbatches",
    "MismatchError",
    "Optimizer",
    "RankLostError",
    "ReplicaError",
    "Step",
    "UsageError",
    "World",
    "all_finite",
    "all_gather",
    "all_mean",
    "all_sum",
    "all_to_all",
    "assign_grads",
    "assign_params",
    "broadcast",
    "check_replicas",
    "checkpoint",
    "clip_by_global_norm",
    "distribute",
    "evaluate",
    "functional",
    "functional_with_state",
    "gathered",
    "global_norm",
    "grad",
    "init",
    "jit",
    "launch",
    "load",
    "lockstep",
    "mask",
    "optimizer",
    "penalties",
    "plot",
    "replicate",
    "rules",
    "save",
    "shard",
    "sync_batchnorm",
    "sync_grads",
    "tag",
    "value_and_grad",
    "value_and_jacobian",
    "verify",
]
