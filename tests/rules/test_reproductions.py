"""The scripts that reproduce published results: their mathematics, and a short run of each."""

import math
import sys

import torch
from torch.testing import assert_close

from examples import burgers_pinn, cagrad_toy


def table(script, steps, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script.__file__, "--steps", str(steps)])
    script.main()
    return [line.split() for line in capsys.readouterr().out.splitlines()[1:]]


def test_the_toy_has_its_published_optimum():
    def mean(point):
        return sum(cagrad_toy.losses(point)) / 2

    assert torch.func.grad(mean)(cagrad_toy.OPTIMUM).norm() < 1e-4


def test_the_toys_runs_do_not_mix():
    runs = [("CAGrad", (-8.5, 7.5)), ("mean", (9.0, 9.0))]
    point = torch.tensor(runs[1][1], requires_grad=True)
    adam = torch.optim.Adam([point], lr=1e-3)
    for _ in range(30):
        adam.zero_grad()
        (sum(cagrad_toy.losses(point)) / 2).backward()
        adam.step()
    assert_close(cagrad_toy.descend(runs, 30)[0][1], point.detach())


def test_every_rule_descends_on_the_toy(monkeypatch, capsys):
    starts = [sum(cagrad_toy.losses(torch.tensor(start))) / 2 for start in cagrad_toy.STARTS] * 4
    for line, start in zip(table(cagrad_toy, 30, monkeypatch, capsys), starts, strict=True):
        assert float(line[5]) < start - 1e-3


def test_the_true_field_solves_burgers_equation():
    x, t, h = torch.linspace(-1, 1, 41, dtype=torch.float64), 0.2, 1e-4
    u, right, left, later, earlier = (
        burgers_pinn.true_field(x + dx, t + dt) for dx, dt in [(0, 0), (h, 0), (-h, 0), (0, h), (0, -h)]
    )
    transport = (later - earlier + u * (right - left)) / (2 * h)
    assert_close(transport, burgers_pinn.VISCOSITY * (right - 2 * u + left) / h**2, rtol=0, atol=1e-4)
    assert_close(burgers_pinn.true_field(x, 0), -torch.sin(math.pi * x))


def test_the_residual_is_that_of_burgers_equation():
    x, t = torch.rand(2, 5, dtype=torch.float64)
    residual = burgers_pinn.error("residual", lambda x, t: x**3 * t, x, t)
    assert_close(residual, x**3 + 3 * x**5 * t**2 - burgers_pinn.VISCOSITY * 6 * x * t)


def test_every_method_learns_on_burgers_equation(monkeypatch, capsys, graphs):
    with torch.compiler.set_stance("force_eager"):
        lines = table(burgers_pinn, 20, monkeypatch, capsys)
    assert [line[0] for line in lines] == ["sum", "ConFIG", "M-ConFIG"]
    untrained, _ = burgers_pinn.train("sum", steps=1, seed=0)
    assert len(graphs) == 1
    assert all(float(line[1]) < untrained for line in lines)
