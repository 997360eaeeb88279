"""Each private torch name in `gradsync._torch.clones` still means what it meant."""

import numpy as np
import torch

from gradsync._torch.clones import clone_each, clone_on_write


def test_clone_each_keeps_every_bit_and_dtype():
    tensors = [
        torch.tensor([-0.0, torch.inf]),
        torch.tensor(2**60 + 1),
        torch.tensor(True),
        torch.ones(1).half(),
    ]
    clones = clone_each(tensors)
    torch.testing.assert_close(clones, tensors, rtol=0, atol=0)
    assert clones[0][0].signbit()
    assert all(a.data_ptr() != b.data_ptr() for a, b in zip(clones, tensors, strict=True))
    assert torch.vmap(lambda x: clone_each([x])[0])(torch.ones(1)) == 1


def test_a_clone_on_write_does_not_see_later_writes():
    for x in (torch.ones(1), torch.from_numpy(np.ones(1))):
        clone = clone_on_write(x)
        x.data.add_(1)
        assert (x, clone) == (2, 1)
