"""The blocks of docs/recipes.md, run on two uneven ranks, against plain autograd in one process."""

import copy
import re
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.reference import F64, assert_exact, assert_same_bits, module_grads
from tests.test_docstrings import examples

START, *SECTIONS = re.split(r"^## ", (Path(__file__).parents[1] / "docs/recipes.md").read_text(), flags=re.M)
RECIPES = {section.partition("\n")[0]: examples(section) for section in SECTIONS}


@pytest.fixture
def follow(ranks):
    """`follow(title, expression)` runs a recipe, and returns its starting point and each rank's result."""

    def job(world, blocks, expression):
        torch.manual_seed(world.rank)
        torch.set_default_dtype(F64)
        try:
            names = {"module_grads": module_grads}
            exec(*examples(START), names)
            start = copy.deepcopy((names["model"], *names["batch"]))
            exec(*blocks, names)
            return start, eval(expression, names)
        finally:
            torch.set_default_dtype(torch.float32)

    def run(title, expression, edit=("", "")):
        blocks = [block.replace(*edit) for block in RECIPES[title]]
        [(model, x, y), _], results = zip(*ranks(2, job, blocks, expression), strict=True)
        return types.SimpleNamespace(model=model, x=x, y=y, results=results)

    return run


def weights(model):
    return {name: x.detach() for name, x in model.named_parameters() if x.requires_grad}


def grads_of(model, loss):
    model.zero_grad()
    loss.backward()
    return module_grads(model)


def fit(run):
    return F.cross_entropy(run.model(run.x), run.y)


def assert_all_have(results, expected):
    assert_same_bits(results)
    assert_exact(results[0], expected)


def test_lora(follow):
    run = follow("LoRA with a frozen reference", "gs.assign_params(tuned, start) or tuned, adapters")
    model = run.results[0][0]
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(3):
        new, old = model(run.x).softmax(1), run.model(run.x).softmax(1)
        kl = (new * (new / old).log()).sum(1).mean()
        grads_of(model, F.cross_entropy(model(run.x), run.y) + 0.1 * kl)
        optimizer.step()
    assert len(weights(model)) == 2
    assert_all_have([adapters for _, adapters in run.results], weights(model))


def test_moving_average(follow):
    run = follow("A moving average of the weights", "average")
    optimizer = torch.optim.AdamW(run.model.parameters(), lr=0.01)
    average = AveragedModel(run.model, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    average.update_parameters(run.model)
    for _ in range(3):
        grads_of(run.model, fit(run))
        optimizer.step()
        average.update_parameters(run.model)
    assert_all_have(run.results, weights(average.module))


def test_muon(follow):
    run = follow("Muon beside AdamW", "hidden | rest")
    hidden, *rest = run.model.parameters()
    optimizers = torch.optim.Muon([hidden], lr=0.02), torch.optim.AdamW(rest, lr=0.01)
    for _ in range(3):
        grads_of(run.model, fit(run))
        for optimizer in optimizers:
            optimizer.step()
    assert_all_have(run.results, weights(run.model))


def sam_grads(model, x, y):
    model = copy.deepcopy(model)
    uphill = nn.utils.parameters_to_vector(grads_of(model, F.cross_entropy(model(x), y)).values())
    moved = nn.utils.parameters_to_vector(model.parameters()) + 0.05 * uphill / uphill.norm()
    nn.utils.vector_to_parameters(moved, model.parameters())
    return grads_of(model, F.cross_entropy(model(x), y))


def test_sam(follow):
    run = follow("Sharpness-aware minimization", "grads")
    assert_all_have(run.results, sam_grads(run.model, run.x, run.y))


def test_sam_with_each_ranks_own_ascent(follow):
    run = follow("Sharpness-aware minimization", "grads, x, y", ("grad(loss)", "grad(loss, sync=False)"))
    shares = [(len(x) / len(run.x), sam_grads(run.model, x, y)) for _, x, y in run.results]
    expected = {name: sum(share * grads[name] for share, grads in shares) for name in weights(run.model)}
    assert_all_have([grads for grads, _, _ in run.results], expected)


def test_hessian_vector_product(follow):
    run = follow("Hessian-vector products", "vector, product")
    vector = run.results[0][0]

    def loss(w1, b1, w2, b2):
        return F.cross_entropy(F.linear(F.linear(run.x, w1, b1).tanh(), w2, b2), run.y)

    _, product = torch.autograd.functional.hvp(loss, tuple(run.model.parameters()), tuple(vector.values()))
    assert_all_have(run.results, (vector, dict(zip(vector, product, strict=True))))


def test_per_sample_clipping(follow):
    run = follow("Per-sample clipping", "grads")
    expected, norms = dict.fromkeys(weights(run.model), 0), []
    for row, label in zip(run.x, run.y, strict=True):
        grads = grads_of(run.model, F.cross_entropy(run.model(row), label))
        norms.append(nn.utils.get_total_norm(grads.values()))
        for name, grad in grads.items():
            expected[name] += grad * min(1, 1.5 / norms[-1]) / len(run.x)
    assert min(norms) < 1.5 < max(norms)
    assert_all_have(run.results, expected)


def test_lbfgs(follow):
    run = follow("L-BFGS", "model.state_dict()")
    optimizer = torch.optim.LBFGS(run.model.parameters(), max_iter=5, line_search_fn="strong_wolfe")

    def closure():
        grads_of(run.model, loss := fit(run))
        return loss.detach()

    assert optimizer.step(closure) > 2 * fit(run)
    assert_all_have(run.results, weights(run.model))


def test_contrastive_chunks(follow):
    run = follow("A large contrastive batch in chunks", "grads")
    cosines = F.cosine_similarity(run.model(run.x)[:, None], run.model(run.x.flip(1))[None], dim=2)
    assert_all_have(run.results, grads_of(run.model, -(cosines / 0.1).log_softmax(1).diag().mean()))


def test_token_weights(follow):
    run = follow("Token weights with `sync_grads`", "module_grads(model), labels")
    grads, labels = zip(*run.results, strict=True)
    first, second = [(mine != -100).sum() for mine in labels]
    assert first != second
    assert first + second < len(run.x)
    assert_all_have(grads, grads_of(run.model, F.cross_entropy(run.model(run.x), torch.cat(labels))))


def test_parameters_that_differ_by_rank(follow):
    run = follow("Parameters that differ by rank", "gs.replicate((centres, grads))")
    centres = run.results[0][0].clone().requires_grad_()
    trunk = grads_of(run.model, F.cross_entropy(run.model(run.x) @ centres.T, run.y))
    assert_all_have([grads for _, grads in run.results], {"trunk": trunk, "centres": centres.grad})
