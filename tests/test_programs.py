"""Random training programs on real ranks, against plain torch in one process.

`GRADSYNC_PROGRAMS=2000 pytest tests/test_programs.py --timeout 0` tries more of them.
"""

import copy
import dataclasses
import os
import tempfile

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradsync as gs
from tests.reference import assert_same_bits, small_buckets

WIDTH, STEPS = 4, 4
OPTIMIZERS = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1},
    "AdamW": {"lr": 0.05, "eps": 0.1},
    "RMSprop": {"lr": 0.02, "eps": 0.1},
}
WRAPS = {
    "gs.checkpoint": gs.checkpoint,
    "checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
    "twice": lambda layer, x: layer(layer(x).tanh()),
}
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 0.04}


@dataclasses.dataclass(frozen=True)
class Program:
    layers: list
    dtype: torch.dtype
    route: str
    is_distributed: bool
    options: dict
    has_mask: bool
    has_penalty: bool
    is_jacobian: bool
    pieces: list
    """The number of pieces on each rank, or nothing for whole batches."""
    optimizer: str
    clips: bool
    donates: bool
    rows: list
    """For each step, the rows of each of three ranks. On two ranks, the second has the third's too."""
    sizes: tuple
    """The number of ranks before the save, and after it."""
    saves_at: int


@st.composite
def programs(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    route, is_distributed = pick("module", "module", "tree", "assign_grads"), pick(False, False, True)
    engine, dtype = (
        pick("auto", "auto", "func", "autograd"),
        pick(torch.float64, torch.float32, torch.bfloat16),
    )
    has_penalty, has_pieces = pick(False, False, True), pick(False, True)
    kinds = ["linear", "layer norm", "tied", "frozen", "twice", "gs.checkpoint"]
    if engine != "func":
        kinds.append("checkpoint")
    if engine != "func" and route == "module" and not has_penalty and not is_distributed:
        kinds.append("reentrant")
    if not has_pieces and dtype != torch.bfloat16:  # These see each piece by itself.
        kinds += ["batch norm", "spectral norm"]
    options = {
        "engine": engine,
        "weights": pick(None, {"labelled": 0.5}, {"all": 2, "labelled": 0}),
        "stop": None if has_penalty else pick(None, {"labelled": "trunk"}),
        "unused": pick(None, "zeros", "none"),
        "overlap": pick(False, True),
        "loss_scale": pick(None, 64),
    }
    rows = st.lists(st.integers(0, 4), min_size=3, max_size=3).filter(lambda rows: sum(rows) > 3)
    return Program(
        layers=draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=3)),
        dtype=torch.float32 if route == "assign_grads" and dtype == torch.bfloat16 else dtype,
        route=route,
        is_distributed=is_distributed,
        options=options,
        has_mask=pick(False, True),
        has_penalty=has_penalty,
        is_jacobian=pick(False, False, True),
        pieces=draw(st.lists(st.integers(1, 3), min_size=3, max_size=3)) if has_pieces else [],
        optimizer=pick(*OPTIMIZERS),
        clips=pick(False, True),
        donates=pick(False, True),
        rows=draw(st.lists(rows, min_size=STEPS, max_size=STEPS)),
        sizes=(pick(2, 3), pick(2, 3)),
        saves_at=draw(st.integers(0, STEPS - 1)),
    )


class Model(nn.Module):
    def __init__(self, program, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.kinds, self.first, self.idle = program.layers, nn.Linear(WIDTH, WIDTH), nn.Linear(1, 1)
        self.layers, self.head = nn.ModuleList(map(self.make_layer, self.kinds)), nn.Linear(WIDTH, 2)
        self.to(program.dtype)

    def make_layer(self, kind):
        layer = nn.Linear(WIDTH, WIDTH).requires_grad_(kind != "frozen")
        if kind == "tied":
            layer.weight = self.first.weight
        if kind == "spectral norm":
            return nn.utils.parametrizations.spectral_norm(layer)
        return {"layer norm": nn.LayerNorm(WIDTH, eps=0.1), "batch norm": nn.BatchNorm1d(WIDTH, eps=0.1)}.get(
            kind, layer
        )

    def forward(self, x, tag, wraps):
        h = tag(self.first(x))
        for kind, layer in zip(self.kinds, self.layers, strict=True):
            h = (wraps[kind](layer, h) if kind in wraps else layer(h)).tanh()
        return self.head(h + x).float() if x.dtype == torch.bfloat16 else self.head(h + x)


def batch_of(program, step):
    generator, rows = torch.Generator().manual_seed(step), sum(program.rows[step])
    x = torch.randn(rows, WIDTH, generator=generator).to(program.dtype)
    return x, torch.rand(rows, generator=generator) < 0.3


def totals(program, model, batch, tag, wraps, input_grad):
    """Each loss as a sum and a count."""
    x, has_label = batch
    y = model(x, tag, wraps)
    found = {
        "all": (y[:, 0].square().sum(), len(x)),
        "labelled": (y[has_label, 1].cos().sum(), has_label.sum()),
    }
    if program.has_penalty:
        found["penalty"] = input_grad(lambda x: model(x, tag, wraps)[:, 0], x).square().sum(), len(x)
    return found


def train(world, program, folder, steps):
    def losses(model, batch):
        found = totals(program, model, batch, lambda h: gs.tag(h, "trunk"), WRAPS, gs.penalties.input_grad)
        return {name: gs.Mean(*pair) for name, pair in found.items()}

    is_resumed = steps.start > 0
    model = gs.sync_batchnorm(Model(program, seed=int(is_resumed)))
    if program.route == "tree":  # Frozen parameters are in no tree, so every start must load them itself.
        frozen = {name: x for name, x in Model(program, seed=0).named_parameters() if not x.requires_grad}
        model.load_state_dict(frozen, strict=False)
    model = gs.distribute(model) if program.is_distributed else model
    cls, hyper = getattr(torch.optim, program.optimizer), OPTIMIZERS[program.optimizer]
    opt, options = gs.optimizer(cls, **hyper), dict(program.options)
    if program.route == "tree":
        params, state, apply = gs.functional_with_state(model)
        run, options["has_state"] = {"params": params, "state": state}, True

        def fn(params, state, batch):
            def call(*args):
                nonlocal state
                y, state = apply(params, state, *args)
                return y

            return losses(call, batch), state
    else:
        run, fn = {"params": model}, losses
    run["opt"] = (
        cls(model.parameters(), **hyper) if program.route == "assign_grads" else opt.init(run["params"])
    )
    if is_resumed:
        run = gs.load(folder, run)
    if program.has_mask:
        options["masks"] = {"all": gs.mask(run["params"], without="first.*")}
    step = (gs.value_and_jacobian if program.is_jacobian else gs.value_and_grad)(fn, **options)

    for number in steps:
        rows = program.rows[number]
        rows = rows if world.size == 3 else [rows[0], rows[1] + rows[2]]
        batch = tuple(x.split(rows)[world.rank] for x in batch_of(program, number))
        batch = gs.Microbatches.split(batch, program.pieces[world.rank]) if program.pieces else batch
        with small_buckets():
            if program.route == "tree":
                (_, run["state"]), grads = step(run["params"], run["state"], batch)
            else:
                _, grads = step(run["params"], batch)
        grads = grads.combine({}) if program.is_jacobian else grads
        grads = gs.clip_by_global_norm(grads, 0.5) if program.clips else grads
        if program.route == "assign_grads":
            run["opt"].zero_grad()
            gs.assign_grads(model, grads)
            run["opt"].step()
        else:
            run["params"], run["opt"] = opt.step(run["params"], grads, run["opt"], donate=program.donates)
    gs.save(folder, run)
    if program.route == "tree":
        gs.assign_params(model, run["params"], run["state"])
    model.zero_grad()
    return gs.replicate(model).state_dict()


def plain_input_grad(fn, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(fn(x).sum(), x, create_graph=True)[0]


def train_alone(program):
    """Each loss gets a forward pass of its own, on a copy of the model. Bfloat16 weights train in float32."""
    model, options = Model(program, seed=0), program.options
    model = model.float() if program.dtype == torch.bfloat16 else model
    trainable = {name: x for name, x in model.named_parameters() if x.requires_grad}
    opt = getattr(torch.optim, program.optimizer)(trainable.values(), **OPTIMIZERS[program.optimizer])
    gives_zeros = options["unused"] == "zeros" or (options["unused"] is None and program.route == "tree")
    for number in range(STEPS):
        for x in trainable.values():
            x.grad = torch.zeros_like(x) if gives_zeros else None
        for loss in ["all", "labelled", "penalty"][: 2 + program.has_penalty]:
            twin, weight = copy.deepcopy(model).to(program.dtype), (options["weights"] or {}).get(loss, 1)
            tag = torch.Tensor.detach if loss in (options["stop"] or ()) else torch.Tensor.clone
            wraps = {"twice": WRAPS["twice"]}
            total, count = totals(program, twin, batch_of(program, number), tag, wraps, plain_input_grad)[
                loss
            ]
            if weight and count:
                twin.zero_grad()
                (weight * total / count).backward()
                for name, x in twin.named_parameters():
                    is_masked = program.has_mask and loss == "all" and name.startswith("first.")
                    if x.grad is not None and not is_masked:
                        own = trainable[name]
                        own.grad = x.grad.to(own.dtype) + (0 if own.grad is None else own.grad)
        for own, new in zip(model.buffers(), twin.buffers(), strict=True):
            own.copy_(new)
        if program.clips:
            nn.utils.clip_grad_norm_(trainable.values(), 0.5)
        opt.step()
    return model.to(program.dtype).state_dict()


@settings(
    max_examples=int(os.environ.get("GRADSYNC_PROGRAMS", 30)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(program=programs())
def test_a_random_program_equals_one_process(ranks, program):
    with tempfile.TemporaryDirectory() as parent:
        folder = os.path.join(parent, "run")
        if program.saves_at:
            ranks(program.sizes[0], train, program, folder, range(program.saves_at))
        results = ranks(program.sizes[1], train, program, folder, range(program.saves_at, STEPS))
    assert_same_bits(results)
    tolerance = TOLERANCES[program.dtype]
    torch.testing.assert_close(results[0], train_alone(program), rtol=tolerance, atol=tolerance)
