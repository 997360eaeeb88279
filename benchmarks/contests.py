"""The contests of the table: a gradsync step, and the best that one would write without it.

A contest is two functions that each take a step and return gradients by parameter name, so that the suite can
check that they agree before it times them.
"""

import copy
import functools
import os

import models
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradsync as gs


def ddp(model, **options):
    return DistributedDataParallel(model, gradient_as_bucket_view=True, **options)


def as_function(model, as_module):
    """What to pass to a step, and a function from that to something that is called like the model."""
    if as_module:
        return model, lambda model: model
    params, apply = gs.functional(model)
    return params, lambda params: functools.partial(apply, params)


def tokens(device):
    return torch.randint(models.VOCABULARY, (16, models.LENGTH), device=device)


def ddp_step(model, loss, batch, wrap=lambda ddp: ddp, **options):
    wrapped = wrap(ddp(model, **options))
    named = dict(model.named_parameters())

    def step():
        for x in named.values():
            x.grad = None
        loss(wrapped, batch).backward()

    return step, lambda: {name: x.grad for name, x in named.items()}


def gradsync_step(model, loss, batch, as_module=False, **options):
    params, bind = as_function(model, as_module)
    transform = gs.value_and_grad(lambda p, batch: loss(bind(p), batch), **options)
    latest = {}

    def step():
        latest["grads"] = transform(params, batch)[1]  # As in a loop, the last gradients live on meanwhile.

    return step, lambda: latest["grads"]


def reduce_flat(tensors):
    """Average `tensors` with one all-reduce, and return views of the result."""
    flat = torch.cat([x.reshape(-1) for x in tensors])
    dist.all_reduce(flat)
    parts = flat.div_(dist.get_world_size()).split([x.numel() for x in tensors])
    return [part.view_as(x) for part, x in zip(parts, tensors, strict=True)]


def by_hand_step(model, backward):
    named = dict(model.named_parameters())

    def step():
        for x in named.values():
            x.grad = None
        backward()
        used = [x for x in named.values() if x.grad is not None]
        for x, grad in zip(used, reduce_flat([x.grad for x in used]), strict=True):
            x.grad = grad

    return step, lambda: {name: x.grad for name, x in named.items() if x.grad is not None}


def replicas(model, device):
    model = gs.broadcast(model.to(device))
    return model, copy.deepcopy(model)


def transformer(device, as_module):
    (ours, theirs), batch = replicas(models.language_model(), device), tokens(device)
    loss = models.next_token_loss
    return gradsync_step(ours, loss, batch, as_module), ddp_step(theirs, loss, batch)


def stacks(device, layers, width, rows):
    """Two copies of a stack of linear layers, and a batch."""
    return *replicas(models.mlp([width] * (layers + 1)), device), torch.randn(rows, width, device=device)


def stack(device, size, wrap=lambda ddp: ddp, **options):
    ours, theirs, x = stacks(device, *size)
    loss = models.squared_error
    return gradsync_step(ours, loss, x, **options), ddp_step(theirs, loss, x, wrap)


def overlap(device, size, overlaps):
    """Against DDP with the fastest of several bucket sizes."""
    from timing import seconds_a_step

    ours, theirs, x = stacks(device, *size)
    baselines = [
        ddp_step(copy.deepcopy(theirs), models.squared_error, x, bucket_cap_mb=cap) for cap in (1, 4, 8, 25)
    ]
    for step, _ in baselines * 2:  # DDP forms its buckets in its second step.
        step()
    best = min(baselines, key=lambda baseline: seconds_a_step(baseline[0], 3, device))
    return gradsync_step(ours, models.squared_error, x, overlap=overlaps), best


def against_jax(device, size):
    """One rank's compiled gradient, with no all-reduce, against `jax.jit` on one thread."""
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    import jax

    ours, _, x = stacks(device, *size)
    params = {name: jax.numpy.asarray(p.detach().numpy()) for name, p in ours.named_parameters()}

    def loss(params, x):
        h = x
        for layer in range(size[0]):
            h = (jax.nn.relu(h) if layer else h) @ params[f"{2 * layer}.weight"].T + params[
                f"{2 * layer}.bias"
            ]
        return ((h - x) ** 2).mean()

    jitted, batch, latest = jax.jit(jax.value_and_grad(loss)), jax.numpy.asarray(x.numpy()), {}

    def step():
        latest["grads"] = jax.block_until_ready(jitted(params, batch)[1])

    return gradsync_step(ours, models.squared_error, x, compile=True, sync=False), (
        step,
        lambda: {name: torch.tensor(grad.tolist()) for name, grad in latest["grads"].items()},
    )


def counted_tasks(device, as_module):
    """Twelve tasks, each of which has labels for about half of the rows."""
    (ours, theirs), x = replicas(models.LabelledTasks(), device), torch.randn(128, 256, device=device)
    labels = torch.randint(-10, 10, (12, 128), device=device).clamp(min=-1)

    def means(model, labels):
        return [gs.Mean(total, (own >= 0).sum()) for total, own in zip(model(x, labels), labels, strict=True)]

    def by_hand(model, labels):
        counts = (labels >= 0).sum(1)
        dist.all_reduce(counts)
        return (torch.stack(model(x, labels)) / counts.clamp(min=1)).sum() * dist.get_world_size()

    return gradsync_step(ours, means, labels, as_module), ddp_step(theirs, by_hand, labels)


def stopped_tag(device):
    (ours, theirs), batch = replicas(models.Pooling(), device), tokens(device)

    def two_backward_passes():
        losses = theirs(batch, True)
        losses["one"].backward(retain_graph=True)
        losses["two"].backward()

    step = gradsync_step(ours, lambda model, batch: model(batch, False), batch, stop={"two": "a_ij"})
    return step, by_hand_step(theirs, two_backward_passes)


def penalised(model, loss, batch, device):
    ours, theirs = replicas(model, device)
    step = gradsync_step(ours, functools.partial(loss, slope=gs.penalties.input_grad), batch, compile=True)
    return step, by_hand_step(theirs, lambda: loss(theirs, batch, models.autograd_slope).backward())


def critic(device):
    batch = *torch.randn(2, 256, 2, device=device), torch.rand(256, 1, device=device)
    return penalised(models.mlp([2, 128, 128, 128, 1], torch.nn.LeakyReLU), models.critic_loss, batch, device)


def pinn(device):
    batch = torch.rand(2000, 2, device=device), torch.rand(100, 2, device=device)
    return penalised(models.mlp([2, *[50] * 5, 1], torch.nn.Tanh), models.burgers_loss, batch, device)


def upgrad_step(model, x, is_masked=False):
    params, apply = gs.functional(model)
    masks = {i: gs.mask(params, only=["trunk.*", f"heads.{i}.*"]) for i in range(4)} if is_masked else None
    transform = gs.value_and_jacobian(lambda p: apply(p, x)[0], masks=masks)
    trunk, latest = gs.mask(params, only="trunk.*"), {}

    def step():
        latest["grads"] = gs.rules.upgrad(transform(params)[1], shared=trunk)

    return step, lambda: latest["grads"]


def upgrad(device, is_masked):
    from torchjd.aggregation import UPGrad
    from torchjd.autojac import jac_to_grad, mtl_backward

    (ours, theirs), x = replicas(models.Tasks(), device), torch.randn(128, 512, device=device)
    shared, own = list(theirs.trunk.parameters()), [list(head.parameters()) for head in theirs.heads]
    heads, aggregator = list(theirs.heads.parameters()), UPGrad()

    def torchjd_step():
        for parameter in shared + heads:
            parameter.grad = None
        losses, features = theirs(x)
        mtl_backward(losses, features, tasks_params=own, shared_params=shared)
        reduced = reduce_flat([p.jac for p in shared] + [p.grad for p in heads])
        for parameter, mean in zip(shared + heads, reduced, strict=True):
            setattr(parameter, "jac" if parameter.grad is None else "grad", mean)
        jac_to_grad(shared, aggregator, optimize_gramian_computation=True)

    return upgrad_step(ours, x, is_masked), (
        torchjd_step,
        lambda: {n: p.grad for n, p in theirs.named_parameters()},
    )


def sharded_upgrad(device):
    (ours, theirs), x = replicas(models.Tasks(), device), torch.randn(128, 512, device=device)
    return upgrad_step(gs.distribute(ours), x), upgrad_step(theirs, x)


def gradsync_training(model, loss, batch, *, clips, donate, fused, as_module=False, **options):
    """The whole step with AdamW. What it reports is the gradient after clipping."""
    params, bind = as_function(model, as_module)
    transform = gs.value_and_grad(lambda p: loss(bind(p), batch), **options)
    opt = gs.optimizer(torch.optim.AdamW, lr=1e-4, fused=fused)
    loop = {"params": params, "state": opt.init(params)}

    def step():
        grads = transform(loop["params"])[1]
        loop["grads"] = gs.clip_by_global_norm(grads, 1.0) if clips else grads
        loop["params"], loop["state"] = opt.step(loop["params"], loop["grads"], loop["state"], donate=donate)

    return step, lambda: loop["grads"]


def torch_training(model, loss, batch, *, clips, fused, uses_fsdp=False):
    if uses_fsdp:
        mesh = DeviceMesh.from_group(dist.group.WORLD, batch.device.type)
        for module in [*(layer for layer in model if isinstance(layer, torch.nn.Linear)), model]:
            fully_shard(module, mesh=mesh)
    wrapped = model if uses_fsdp else ddp(model)
    named = dict(model.named_parameters())
    adamw = torch.optim.AdamW(named.values(), lr=1e-4, fused=fused)

    def step():
        adamw.zero_grad()
        loss(wrapped, batch).backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
        adamw.step()

    return step, lambda: {name: x.grad for name, x in named.items()}


def transformer_training(device):
    (ours, theirs), batch = replicas(models.language_model(), device), tokens(device)
    settings = {"loss": models.next_token_loss, "batch": batch, "clips": False, "fused": None}
    return gradsync_training(ours, donate=True, **settings), torch_training(theirs, **settings)


def stack_training(device, size, *, fused, clips=True, is_sharded=False, uses_fsdp=False, as_module=False):
    ours, theirs, x = stacks(device, *size)
    settings = {"loss": models.squared_error, "batch": x, "clips": clips, "fused": fused}
    step = gradsync_training(
        gs.distribute(ours) if is_sharded else ours, donate=bool(fused), as_module=as_module, **settings
    )
    return step, torch_training(theirs, uses_fsdp=uses_fsdp, **settings)
