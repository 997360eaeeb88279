import dataclasses
import io
from pathlib import Path

import optree
import pytest
import torch

import gradsync as gs

STORED = Path(__file__).parents[1] / "data" / "loss_scale_0.1.pt"


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(
    ("first", "settings"),
    [
        (2.0**16, {"growth_interval": 3}),
        (3.0, {"growth_interval": 1, "growth_factor": 1.5, "backoff_factor": 0.25}),
        (2.0**126, {"growth_interval": 1}),
    ],
)
def test_it_moves_as_torchs_scaler_does(first, settings, as_tensor):
    scale, scaler = gs.LossScale(first, **settings), torch.amp.GradScaler("cpu", first, **settings)
    weight = torch.zeros((), requires_grad=True)
    sgd = torch.optim.SGD([weight])
    for finite in (torch.rand(60) < 0.8).tolist():
        scaler.scale(weight)
        weight.grad = torch.tensor(0.0 if finite else torch.inf)
        scaler.step(sgd)
        scaler.update()
        scale = scale.update(torch.tensor(finite) if as_tensor else finite)
        assert scale.value.item() == scaler.get_scale()
        assert (scale.value.shape, scale.value.dtype) == ((), torch.float32)


@pytest.mark.parametrize(("finite", "limit"), [(False, 2.0**-126), (True, 2.0**127)])
def test_it_stops_short_of_zero_and_infinity(finite, limit):
    scale = gs.LossScale(growth_interval=1)
    for _ in range(200):
        scale = scale.update(finite)
    assert scale.value == limit


def test_it_is_immutable():
    first = torch.tensor(8.0)
    scale = gs.LossScale(first)
    first.zero_()
    scale.update(False)
    scale.update(True)
    assert (scale.value, scale.streak) == (8, 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        scale.value = torch.tensor(1.0)


def test_it_follows_the_flag_to_its_device_and_reads_nothing():
    scale = gs.LossScale()
    for finite in [torch.empty((), dtype=torch.bool, device="meta"), True, torch.tensor(False)]:
        scale = scale.update(finite)
        assert scale.value.is_meta
        assert scale.streak.is_meta


def test_it_is_a_pytree():
    scale = gs.LossScale(4.0, growth_interval=3).update(True)
    assert optree.tree_paths(scale, namespace="torch") == [("value",), ("streak",)]
    doubled = optree.tree_map(lambda x: 2 * x, scale, namespace="torch")
    assert doubled.update(True).value == 16


def test_it_is_saved_under_its_public_name():
    file = io.BytesIO()
    torch.save(gs.LossScale(4.0, growth_interval=2).update(True), file)
    assert b"gradsync\nLossScale" in file.getvalue()
    file.seek(0)
    assert torch.load(file, weights_only=True).update(True).value == 8


def test_a_scale_stored_by_the_first_release_continues():
    """The file holds a scale of 1024, with factors 4 and 1/4, that is one finite step from growing."""
    scale = torch.load(STORED, weights_only=True)
    assert (scale.value, scale.update(True).value, scale.update(False).value) == (1024, 4096, 256)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"value": 0}, "loss scale is 0"),
        ({"value": 1e39}, "positive float32"),
        ({"value": float("nan")}, "is nan"),
        ({"value": torch.ones(2)}, "loss scale is tensor"),
        ({"growth_interval": 0}, "growth_interval is 0"),
        ({"growth_factor": 1}, "growth_factor is 1"),
        ({"backoff_factor": 2}, "backoff_factor is 2"),
    ],
)
def test_bad_settings(arguments, words):
    with pytest.raises(gs.UsageError, match=words):
        gs.LossScale(**arguments)


@pytest.mark.parametrize("finite", [{"w": torch.ones(1)}, torch.tensor(1.0), torch.tensor([True, True])])
def test_update_wants_one_bool(finite):
    with pytest.raises(gs.UsageError, match="all_finite"):
        gs.LossScale().update(finite)
