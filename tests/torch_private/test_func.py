"""Each private torch name in `gradsync._torch.func` still means what it meant."""

import torch
import torch.utils._pytree
import torch.utils.checkpoint

from gradsync._torch.func import (
    at_level,
    func_level,
    is_batching,
    is_tracked,
    is_wrapper,
    level_of,
    unwrapped,
    without_dead_wrappers,
)


def test_levels_and_wrappers():
    seen, outside = {}, torch.ones(())

    def inner(y, x):
        z = x * 2
        assert (func_level(), level_of(z), level_of(at_level(z, 1))) == (2, 2, 1)
        assert (z.requires_grad, is_tracked(z), is_tracked(torch.ones(1))) == (
            False,
            True,
            False,
        )
        seen["primal"] = y * outside
        assert not any(map(is_wrapper, unwrapped([z, outside])))
        assert (is_batching(), torch.vmap(lambda x: x + is_batching())(torch.zeros(1))) == (False, 1)
        return y * z

    torch.func.grad(lambda x: torch.func.grad(inner)(x, x))(torch.ones(()))
    assert func_level() == 0
    assert (is_wrapper(seen["primal"]), is_wrapper(outside)) == (True, False)
    assert without_dead_wrappers(seen["primal"]).detach().numpy() == 1
