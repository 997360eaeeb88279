"""Each private torch name in `gradsync._torch.modules` still means what it meant."""

import torch
from torch import nn

from gradsync._torch.modules import (
    BUFFERS,
    PARAMETERS,
    derived_attributes,
    is_compiled,
    named_tensors,
    only_records_statistics,
    posing_as_parameters,
)


def test_module_internals():
    norm, lstm = nn.BatchNorm1d(2), nn.LSTM(2, 2)
    assert vars(norm)[PARAMETERS]["weight"] is norm.weight
    assert vars(norm)[BUFFERS]["running_var"] is norm.running_var
    assert (only_records_statistics(norm), only_records_statistics(lstm)) == (True, False)
    assert set(derived_attributes(lstm)) < vars(lstm).keys()
    assert derived_attributes(nn.utils.spectral_norm(nn.Linear(2, 2))) == ["weight"]


def test_a_tensor_poses_as_a_parameter():
    x = torch.ones(1)
    with posing_as_parameters([x]):
        assert isinstance(x, nn.Parameter)
    assert not isinstance(x, nn.Parameter)


def test_both_ways_to_compile_a_module_are_recognised():
    layer = nn.Linear(2, 2)
    assert (is_compiled(layer), is_compiled(torch.compile(layer, backend="eager"))) == (False, True)
    layer.compile(backend="eager")
    assert is_compiled(layer)


def test_named_tensors_are_torchs_own_in_its_order():
    shared = nn.BatchNorm1d(2)
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2, bias=False), shared), shared, nn.Linear(2, 2))
    model[2].weight = model[0][0].weight
    model.register_module("absent", None)
    for found, expected in zip(
        named_tensors(model), (model.named_parameters(), model.named_buffers()), strict=True
    ):
        assert [(name, id(x)) for name, x in found.items()] == [(name, id(x)) for name, x in expected]
