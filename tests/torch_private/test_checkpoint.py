"""Each private torch name in `gradsync._torch.checkpoint` still means what it meant."""

import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

from gradsync._torch.checkpoint import is_part_of_an_index


def test_it_knows_all_that_torchs_index_refers_to(tmp_path):
    unknown = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            if not is_part_of_an_index(module, name):
                unknown.add(module.partition(".")[0])
            return super().find_class(module, name)

    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"w": [torch.ones(2).bfloat16()], "step": 1}, checkpoint_id=tmp_path)
    Recorder(io.BytesIO((tmp_path / ".metadata").read_bytes())).load()
    assert unknown == {"pathlib"}
    assert not is_part_of_an_index("torch", "load")
