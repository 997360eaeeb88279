"""Each private torch name in `gradsync._torch.modules` still means what it meant."""

from torch import nn

from gradsync._torch.modules import BUFFERS, PARAMETERS, derived_attributes, only_records_statistics


def test_module_internals():
    norm, lstm = nn.BatchNorm1d(2), nn.LSTM(2, 2)
    assert vars(norm)[PARAMETERS]["weight"] is norm.weight
    assert vars(norm)[BUFFERS]["running_var"] is norm.running_var
    assert (only_records_statistics(norm), only_records_statistics(lstm)) == (True, False)
    assert set(derived_attributes(lstm)) < vars(lstm).keys()
    assert derived_attributes(nn.utils.spectral_norm(nn.Linear(2, 2))) == ["weight"]
