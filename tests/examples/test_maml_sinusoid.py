"""MAML's gradient through opt.step is plain autograd's, and a short run of the script learns."""

import sys

import numpy as np
import optree
import torch
from torch.testing import assert_close

import gradsync as gs
from examples import maml_sinusoid as maml


def test_the_meta_gradient_is_that_of_an_update_written_by_hand():
    layers = optree.tree_map(lambda x: torch.randn_like(x).double() / 3, maml.initial_layers())
    tasks = optree.tree_map(torch.Tensor.double, maml.draw_tasks(np.random.default_rng(0), 3, 5))
    inner = gs.optimizer(torch.optim.SGD, lr=0.01)
    found = gs.grad(lambda layers: maml.adapted_errors(layers, tasks, inner, 2).sum())(layers)

    start, structure = optree.tree_flatten(optree.tree_map(torch.Tensor.requires_grad_, layers))
    for index in range(3):
        adapted, (support, query) = start, optree.tree_map(lambda x, index=index: x[index], tasks)
        for _ in range(2):
            grads = torch.autograd.grad(
                maml.error(structure.unflatten(adapted), support), adapted, create_graph=True
            )
            adapted = [x - 0.01 * grad for x, grad in zip(adapted, grads, strict=True)]
        maml.error(structure.unflatten(adapted), query).backward()
    assert_close(found, structure.unflatten([x.grad for x in start]))


def test_a_wave_whose_error_is_huge_or_nan_counts_as_diverged(monkeypatch, capsys):
    errors = torch.tensor([0.5, 1, 2, 25, 1e6, torch.nan, torch.nan])
    monkeypatch.setattr(maml, "adapted_errors", lambda *args: errors)
    maml.report(None, None)
    assert capsys.readouterr().out.splitlines()[-1].split() == ["10", "inf", "25.000", "3"]


def test_a_short_run_lowers_the_error(graphs, monkeypatch, capsys):
    monkeypatch.setattr(maml, "TEST_TASKS", 100)

    def errors(*args):
        monkeypatch.setattr(sys, "argv", [maml.__file__, *args])
        maml.main()
        return np.array([float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[1:]])

    # This early in training, further steps at the default rate overfit the five points.
    assert errors("--steps=200")[0] < 0.95 * errors("--steps=0")[0]
    slow = "--inner-rate=0.001"
    assert (errors("--steps=200", slow) < 0.95 * errors("--steps=0", slow)).tolist() == [True] * 3
    assert len(graphs) == 2  # Each run's whole step is one graph.
