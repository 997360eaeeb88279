"""MAML's gradient through opt.step is plain autograd's, and a short run of the script learns."""

import sys

import optree
import torch
from torch.testing import assert_close

import gradsync as gs
from examples import maml_sinusoid as maml


def test_the_meta_gradient_is_that_of_an_update_written_by_hand():
    layers = optree.tree_map(lambda x: torch.randn_like(x).double() / 3, maml.initial_layers())
    tasks = optree.tree_map(torch.Tensor.double, maml.draw_tasks(3, 5, 4))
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


def test_a_short_run_lowers_the_error(monkeypatch, capsys):
    monkeypatch.setattr(maml, "TEST_TASKS", 100)

    def errors(steps):
        monkeypatch.setattr(sys, "argv", [maml.__file__, "--steps", str(steps)])
        maml.main()
        return [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[1:]]

    assert all(trained < 0.95 * untrained for trained, untrained in zip(errors(200), errors(0), strict=True))
