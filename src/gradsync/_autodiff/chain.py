"""The order in which a backward pass crosses the collectives of a loss.

A collective's backward is a collective too, so every rank must run all of them, in one order, even a rank
whose own losses never use the result. Each collective therefore takes a token, a scalar that requires grad,
and returns the next one. A pass from the last token to the first crosses them all, in reverse order.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(eq=False)
class CollectiveChain:
    """The tokens of one call. Both are `None` if the call takes no gradient."""

    anchor: Tensor | None = None
    """The first token, which is an input of the transform."""
    token: Tensor | None = None
    """The latest token."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """The kind of each loss, on which the ranks must agree when a pass crosses a collective."""
    pass_label: str = ""
    """The losses of the running pass, as messages name them."""
    has_hidden_collectives: bool = False
    """Whether an `autograd.Function` called one, which it may call again in its backward, off the chain."""

    @property
    def has_collectives(self) -> bool:
        return self.token is not self.anchor or self.has_hidden_collectives
