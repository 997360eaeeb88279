"""WGAN-GP covers the ring of Gaussians."""

import re

import gradsync as gs
from examples import wgan_ring
from tests.examples.common import run


def test_two_ranks_cover_all_eight_modes(monkeypatch):
    """The data puts 12.4% of its samples at each mode, and points spread evenly along the ring 2.4%."""
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # Compiling would take longer than all the steps.
    shares = [float(share) for share in re.findall(r"([\d.]+)%", run("wgan_ring", ranks=2).stdout)]
    assert len(shares) == 8
    assert min(shares) > 5


def test_both_players_are_one_graph_that_is_compiled_once(monkeypatch, graphs):
    monkeypatch.setattr(wgan_ring, "STEPS", 3)
    wgan_ring.train(gs.init(device="cpu"), seed=0)
    assert len(graphs) == 1
