import copy
import inspect
import io
import sys
import warnings
from pathlib import Path

import optree
import pytest
import torch
from torch import nn, optim

import gradsync as gs
from gradsync._optim import plan, skipping

STORED = Path(__file__).parents[1] / "data" / "adamw_0.1.pt"
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

CLASSES = [
    cls
    for cls in vars(optim).values()
    if isinstance(cls, type) and cls not in (optim.Optimizer, optim.LBFGS, optim.SparseAdam)
]
UNUSUAL = {"weight_decay": 0.1, "momentum": 0.8, "amsgrad": True, "centered": True, "lr_decay": 0.1}


def variants():
    for cls in CLASSES:
        names = inspect.signature(cls).parameters
        unusual = {name: value for name, value in UNUSUAL.items() if name in names}
        for kernel in [{}, *({name: True} for name in ("foreach", "fused") if name in names)]:
            yield cls, kernel
            yield cls, kernel | unusual | ({"maximize": True} if "maximize" in names else {})
            if cls is optim.SGD:
                yield cls, kernel | {"momentum": 0.9, "nesterov": True}


VARIANTS = [pytest.param(cls, hyper, id="-".join([cls.__name__, *hyper])) for cls, hyper in variants()]


def make_params(device="cpu"):
    return {"a": torch.randn(3, 4).to(device), "b": torch.randn(5, 2).to(device)}


def make_grads(params):
    """Views into one flat buffer, as a transform returns them."""
    sizes = [param.numel() for param in params.values()]
    pieces = torch.randn(1 + sum(sizes)).to(params["a"].device)[1:].split(sizes)
    return {name: piece.view_as(params[name]) for name, piece in zip(params, pieces, strict=True)}


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def own_part(opt_state):
    """The state without what gradsync stores beside the class's own, under names in angle brackets."""
    return {
        path: {name: value for name, value in state.items() if not name.startswith("<")}
        for path, state in opt_state.items()
        if not path.startswith("<")
    }


class Plain:
    """The reference: one torch optimizer for the whole run."""

    def __init__(self, cls, params, **hyper):
        self.params = copy.deepcopy(params)
        self.inner = cls(self.params.values(), **hyper)

    def step(self, grads):
        for name, grad in grads.items():
            self.params[name].grad = None if grad is None else grad.clone()
        with torch.no_grad():
            self.inner.step()

    @property
    def result(self):
        return self.params, {name: self.inner.state[param] for name, param in self.params.items()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(("cls", "hyper"), VARIANTS)
def test_every_class_gives_torchs_bits_and_writes_only_what_is_donated(cls, hyper, donate, device):
    params = make_params(device)
    opt, plain = gs.optimizer(cls, **hyper), Plain(cls, params, **hyper)
    state = opt.init(params)
    for step in range(8):
        grads = make_grads(params) | ({"b": None} if step == 2 else {})
        given, kept = (params, grads, state), copy.deepcopy((params, grads, state))
        if step in (0, 4):
            skipped = opt.step(params, grads, state, skip=torch.tensor(True) if step else True, donate=donate)
            same(skipped, kept[::2])
        params, state = opt.step(params, grads, state, donate=donate)
        plain.step(kept[1])
        same((params, state), plain.result)
        same(grads, kept[1])
        if donate:
            assert params["a"].data_ptr() == given[0]["a"].data_ptr()
        else:
            same(given, kept)


@pytest.mark.parametrize("cls", [cls for cls in CLASSES if cls not in (optim.Adafactor, optim.Muon)])
def test_mixed_dtypes_and_layouts_give_torchs_bits(cls):
    params = {
        "bfloat16": torch.randn(3, dtype=torch.bfloat16),
        "complex": torch.randn(3, dtype=torch.complex128),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "scalar": torch.randn((), dtype=torch.float64),
        "empty": torch.ones(0, 2),
    }
    opt, plain = gs.optimizer(cls, precise=False), Plain(cls, params)
    state = opt.init(params)
    for donate in (False, True, False):
        grads = {name: torch.randn_like(param) for name, param in params.items()}
        params, state = opt.step(params, grads, state, donate=donate)
        plain.step(grads)
    torch.testing.assert_close((params, state), plain.result, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("cls", CLASSES)
def test_a_saved_state_continues_bit_for_bit(cls):
    params, opt = make_params(), gs.optimizer(cls)
    state = opt.init(params)
    for _ in range(3):
        params, state = opt.step(params, make_grads(params), state)
    file, grads = io.BytesIO(), make_grads(params)
    torch.save((params, state), file)
    file.seek(0)
    loaded, loaded_state = torch.load(file, weights_only=True)
    same(gs.optimizer(cls).step(loaded, grads, loaded_state), opt.step(params, grads, state))


def test_a_state_stored_by_the_first_release_continues():
    """The file holds the result of the first two of these three steps."""
    plain = Plain(optim.AdamW, {"w": torch.arange(3.0)}, lr=0.1)
    for grad in (1.0, -2.0, 0.5):
        plain.step({"w": torch.full((3,), grad)})
    params, state = torch.load(STORED, weights_only=True)
    params, _ = gs.optimizer(optim.AdamW, lr=0.1).step(params, {"layer": [torch.full((3,), 0.5)]}, state)
    torch.testing.assert_close(params["layer"][0], plain.params["w"])


def test_groups_schedule_and_hyper_match_torch():
    params = make_params()
    opt = gs.optimizer(optim.AdamW, lr=0.1, groups=[(gs.mask(params, only="b"), {"lr": 0.3, "eps": 0.01})])
    state, theirs = opt.init(params), copy.deepcopy(params)
    inner = optim.AdamW([{"params": theirs["a"]}, {"params": theirs["b"], "lr": 0.3, "eps": 0.01}], lr=0.1)
    schedule = optim.lr_scheduler.LambdaLR(inner, lambda step: step / 7)
    for step in range(4):
        grads, eps = make_grads(params), 0.1 * (step + 1)
        params, state = opt.step(params, grads, state, lr_scale=step / 7, hyper={"eps": eps})
        inner.param_groups[0]["eps"] = eps
        for name, grad in grads.items():
            theirs[name].grad = grad
        inner.step()
        schedule.step()
        same(params, theirs)


def test_any_tree_is_aligned_by_path_and_holds_no_graph():
    weight, phase = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones((), dtype=torch.complex64))
    params = {
        "w": weight,
        "inner": (phase, None, torch.tensor(3), "text"),
        "idle": nn.Parameter(torch.ones(1)),
    }
    grads = {"idle": None, "inner": (torch.tensor(1j), None, None, None), "w": weight * 2}
    opt = gs.optimizer(optim.SGD, lr=0.25, momentum=0.9)
    for donate in (False, True):
        new, state = opt.step(params, grads, opt.init(params), donate=donate)
        assert list(new) == list(params)
        assert list(state) == ["w", "inner.0", "idle"]
        assert new["inner"] == (1 - 0.25j, None, 3, "text")
        assert new["w"].tolist() == [0.5, 0.5]
        tensors = [x for x in optree.tree_leaves((new, state)) if isinstance(x, torch.Tensor)]
        assert not any(x.requires_grad or x.grad is not None for x in tensors)
        assert weight.grad is None
        assert weight[0] == (0.5 if donate else 1)


def test_a_bare_tensor_and_a_tree_of_nones():
    opt, x = gs.optimizer(optim.SGD, lr=1), torch.ones(2)
    same(opt.step(x, x, opt.init(x))[0], torch.zeros(2))
    same(opt.step(x, None, opt.init(x)), (x, {"": {}}))


def test_freezing_and_thawing():
    params = make_params()
    opt = gs.optimizer(optim.Adam, groups=[(gs.mask(params, only="b"), {"lr": 0.001})])
    plain, state = Plain(optim.Adam, params), opt.init(params)
    for names in ["ab", "a", "b", "ab"]:
        grads = make_grads(params)
        moved, state = opt.step({n: params[n] for n in names}, {n: grads[n] for n in names}, state)
        params |= moved
        plain.step({name: grad if name in names else None for name, grad in grads.items()})
    same((params, state), plain.result)


def test_a_new_parameter_needs_the_merge_that_the_error_shows():
    params, opt = make_params(), gs.optimizer(optim.Adam)
    first = {"a": params["a"]}
    _, state = opt.step(first, first, opt.init(first))
    with pytest.raises(gs.UsageError, match=r"'b'.*opt.init\(params\) \| opt_state"):
        opt.step(params, params, state)
    _, state = opt.step(params, params, opt.init(params) | state)
    assert (state["a"]["step"], state["b"]["step"]) == (2, 1)


@pytest.mark.parametrize(("cls", "hyper"), [(optim.SGD, {"momentum": 0.9}), (optim.Adam, {})])
def test_fused_kernels_take_a_late_leaf_and_gradients_of_another_layout(cls, hyper):
    params = make_params()
    opt, plain = gs.optimizer(cls, lr=0.1, fused=True, **hyper), Plain(cls, params, lr=0.1, **hyper)
    state = opt.init(params)
    for step in range(3):
        grads = {"a": torch.randn(4, 3).T, "b": torch.randn(5, 4)[:, ::2] if step else None}
        params, state = opt.step(params, grads, state)
        plain.step(grads)
    torch.testing.assert_close((params, state), plain.result)
    gaps = torch.ones(6)[::2]
    with pytest.raises(gs.UsageError, match="view with gaps"):
        opt.step(gaps, torch.ones(6)[::2], opt.init(gaps), donate=True)


def test_sparse_gradients_reach_the_classes_that_take_them():
    params = make_params()
    opt, plain = gs.optimizer(optim.SGD, momentum=0.9), Plain(optim.SGD, params, momentum=0.9)
    state = opt.init(params)
    for _ in range(3):
        grads = {name: grad.to_sparse() for name, grad in make_grads(params).items()}
        params, state = opt.step(params, grads, state)
        plain.step(grads)
    same(params, plain.params)


@pytest.mark.parametrize("cls", [optim.Adam, optim.AdamW])
@pytest.mark.parametrize("hyper", [{}, {"fused": True}, {"lr": torch.tensor(0.1)}], ids=str)
def test_adam_gives_torchs_bits_on_small_and_large_leaves_of_several_dtypes(cls, hyper):
    params = {
        f"{dtype}{size}": torch.randn(size, dtype=dtype)
        for dtype in (torch.float32, torch.float64, torch.bfloat16)
        for size in (1, 37, 4099, 2**14 + 1)
    }
    opt, plain = (
        gs.optimizer(cls, precise=False, weight_decay=0.1, **hyper),
        Plain(cls, params, weight_decay=0.1, **hyper),
    )
    state = opt.init(params)
    for _ in range(4):
        grads = {name: torch.randn_like(param) for name, param in params.items()}
        params, state = opt.step(params, grads, state)
        plain.step(grads)
    same((params, state), plain.result)


def test_a_steady_fused_step_with_clipping_runs_no_more_operators_than_torchs_loop():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(24)))
    params = {name: param.detach().clone() for name, param in model.named_parameters()}
    grads = {name: torch.ones_like(param) for name, param in params.items()}
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    opt, theirs = gs.optimizer(optim.AdamW, fused=True), optim.AdamW(model.parameters(), fused=True)
    params, state = opt.step(params, grads, opt.init(params))
    theirs.step()
    with torch.profiler.profile(acc_events=True) as ours_ran:
        opt.step(params, gs.clip_by_global_norm(grads, 1), state, donate=True)
    with torch.profiler.profile(acc_events=True) as theirs_ran:
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        theirs.step()
    assert len(ours_ran.events()) <= len(theirs_ran.events())


def reads_on_the_host(cls, hyper):
    """torch has no variant of these that keeps its step count on the device."""
    if cls is optim.Adagrad:
        return not hyper.get("fused") and (hyper.get("foreach") or torch.__version__ < "2.13")
    return cls is optim.Adafactor


@pytest.fixture
def any_device(monkeypatch):
    """Lift torch's lists of the devices that may use its capturable and fused variants."""
    for name, module in list(sys.modules.items()):
        for devices in ("_get_capturable_supported_devices", "_get_fused_kernels_supported_devices"):
            if name.startswith("torch.optim.") and hasattr(module, devices):
                monkeypatch.setattr(module, devices, lambda **_: ["cpu", "meta", "cuda"])


@pytest.mark.usefixtures("any_device")
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(("cls", "hyper"), [x for x in VARIANTS if not reads_on_the_host(*x.values)])
def test_a_flag_on_the_device_is_not_read(cls, hyper, donate, monkeypatch):
    params, opt = make_params(), gs.optimizer(cls, **hyper)
    params, state = opt.step(params, make_grads(params), opt.init(params))
    for kernel in ("_fused_sgd_", "_fused_adagrad_"):  # These have no meta version; all around them runs.
        monkeypatch.setattr(torch, kernel, lambda *_, **__: None)
    params, state = optree.tree_map(
        lambda x: x.to("meta") if x.ndim or cls is optim.ASGD else x, (params, state)
    )
    for _ in range(2):
        grads = make_grads(params)
        params, state = opt.step(params, grads, state, skip=~gs.all_finite(grads), donate=donate)
        assert all(leaf.is_meta for leaf in optree.tree_leaves((params, state)))


@pytest.mark.usefixtures("any_device")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(("cls", "hyper"), VARIANTS)
def test_a_flag_on_the_device_skips_exactly(cls, hyper, donate, device, monkeypatch):
    """On the CPU, the flag is treated as if it were on an accelerator."""
    monkeypatch.setattr(skipping, "_costs_a_wait", lambda flag: True)
    params = make_params(device)
    opt, plain = gs.optimizer(cls, **hyper), Plain(cls, params, **hyper)
    state = opt.init(params)
    for skip in [True, False, False, True, True, False, True, False]:
        grads = make_grads(params)
        if skip:
            grads["a"][0] = torch.inf
        else:
            plain.step(grads)
        given, kept = (params, grads, state), copy.deepcopy((params, grads, state))
        flag = torch.tensor([3.0 * skip], device=device)
        params, state = opt.step(params, grads, state, skip=flag, donate=donate)
        if skip:
            same((params, state), kept[::2])
        if donate:
            assert params["a"].data_ptr() == given[0]["a"].data_ptr()
        else:
            same(given, kept)
    torch.testing.assert_close((params, state), plain.result, check_device=False)


@needs_cuda
@pytest.mark.parametrize("cls", [cls for cls in CLASSES if not reads_on_the_host(cls, {})])
def test_a_steady_step_never_waits_for_the_gpu(cls):
    params, opt, scale = make_params("cuda"), gs.optimizer(cls), gs.LossScale()
    grads, state = make_grads(params), opt.init(params)
    try:
        for mode in ("default", "error", "error"):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch calls this mode a prototype.
                torch.cuda.set_sync_debug_mode(mode)
            finite = gs.all_finite(grads)
            params, state = opt.step(params, gs.clip_by_global_norm(grads, 1), state, skip=~finite)
            scale = scale.update(finite)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert scale.streak == 3


BIAS = {"w": False, "b": True}


@pytest.mark.parametrize(
    ("cls", "options", "words"),
    [
        (optim.LBFGS, {}, "LBFGS needs a closure.*assign_grads"),
        (optim.SparseAdam, {}, "are dense. Use torch.optim.Adam"),
        (optim.SGD([torch.ones(1)]), {}, "not an instance of SGD"),
        ("adam", {}, "takes a class.*'adam'"),
        (optim.Adam, {"weightdecay": 1}, "Did you mean 'weight_decay'"),
        (optim.Adam, {"lr": -1}, "Adam refused.*-1"),
        (optim.Adam, {"differentiable": True}, "no graph"),
        (optim.Adam, {"groups": [(BIAS, {"Lr": 1})]}, "no hyperparameter 'Lr'"),
        (optim.Adam, {"groups": [(BIAS, {"lr": -1})]}, "Adam refused.*-1"),
        (optim.Adam, {"groups": [{"params": [], "lr": 1}]}, r"groups\[0\] is a dict"),
        (optim.Adam, {"groups": [("b", {})]}, r"groups\[0\] holds a str"),
        (optim.Adam, {"groups": [({"w": True, "c": True}, {})]}, r"groups\[0\] has 'c'"),
        (optim.Adam, {"groups": [(BIAS, {}), (True, {})]}, r"groups\[0\] and groups\[1\] both hold 'b'"),
    ],
)
def test_bad_optimizers(cls, options, words):
    with pytest.raises(gs.UsageError, match=words):
        gs.optimizer(cls, **options).init({"w": torch.ones(2), "b": torch.ones(1)})


ONE = torch.ones(2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"params": nn.Linear(1, 1).parameters()}, "pytree of tensors"),
        ({"params": {"a.b": ONE, "a": {"b": ONE}}}, "have the dotted path 'a.b'"),
        ({"params": {"w": ONE, "bias": ONE.detach()}, "donate": True}, "'w' and 'bias' share memory"),
        ({"params": {"w": ONE, "bias": 3}}, "Found 3 for 'bias'"),
        ({"grads": {"w": ONE}}, "lack 'bias'"),
        ({"grads": {"w": ONE, "bais": ONE}}, "have 'bais'.*Did you mean 'bias'"),
        ({"grads": {"w": ONE, "bias": torch.ones(1)}}, r"float32\[2\] on cpu for 'bias'.*float32\[1\]"),
        ({"grads": {"w": ONE, "bias": ONE.double()}}, r"float64\[2\]"),
        ({"grads": {"w": ONE, "bias": ONE.to("meta")}}, "on meta"),
        ({"opt_state": None}, "opt.init"),
        ({"hyper": {"beta": 1}}, "Did you mean 'betas'"),
        ({"skip": -2}, "skip is -2.*not finite"),
        ({"skip": ONE}, "one element"),
    ],
)
def test_bad_steps(change, words):
    params, opt = {"w": torch.ones(2), "bias": torch.ones(2)}, gs.optimizer(optim.Adam)
    good = {"params": params, "grads": copy.deepcopy(params), "opt_state": opt.init(params)}
    for _ in range(2):  # What is kept from a good step must not let a bad one through.
        with pytest.raises(gs.UsageError, match=words):
            opt.step(**good | change)
        opt.step(**good, donate=change.get("donate", False))


def test_a_steady_step_is_checked_once_and_an_optimizer_can_still_be_copied(monkeypatch):
    params, opt = make_params(), gs.optimizer(optim.AdamW)
    params, state = opt.step(params, make_grads(params), opt.init(params))
    twin = copy.deepcopy(opt)
    grads = make_grads(params)
    expected = twin.step(params, grads, state)
    monkeypatch.setattr(plan, "checked_leaves", None)
    same(opt.step(params, grads, state), expected)


def test_repr():
    opt = gs.optimizer(optim.SGD, lr=0.1, groups=[(BIAS, {"lr": 1})])
    assert repr(opt) == "gs.optimizer(SGD, lr=0.1, groups=[(..., {'lr': 1})])"
