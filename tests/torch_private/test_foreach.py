"""Each private torch name in `gradsync._torch.foreach` still means what it meant."""

import torch
import torch.utils._pytree
import torch.utils.checkpoint

from gradsync._torch.foreach import copy_each


def test_copy_each():
    targets = [torch.zeros(2), torch.zeros((), dtype=torch.float64)]
    copy_each(targets, [torch.ones(2).half(), torch.tensor(3)])
    assert [x.tolist() for x in targets] == [[1, 1], 3]
