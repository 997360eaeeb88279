"""The chains that a new collective joins: those of the transforms, and those of a recomputation.

A recomputation has a backward pass of its own, which must cross its collectives too. So it links them into a
side chain, which ends with it. `chain.py` explains the tokens.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.scope import Phase, Scope
from gradsync._context import Setting

_side_chains: ContextVar[tuple[CollectiveChain, ...]] = ContextVar("side_chains", default=())


def open_chains(scopes: Sequence[Scope]) -> list[CollectiveChain]:
    """The chains that are still being recorded. Each has a token."""
    chains = [scope.state(CollectiveChain) for scope in scopes if scope.phase is Phase.FORWARD]
    return [chain for chain in (*chains, *_side_chains.get()) if chain.token is not None]


def extending(chains: Sequence[CollectiveChain]) -> contextlib.AbstractContextManager[None]:
    """Link the collectives inside into `chains` as well."""
    return Setting(_side_chains, (*_side_chains.get(), *chains))


@contextlib.contextmanager
def unlinked(scopes: Sequence[Scope]) -> Iterator[None]:
    """Leave the open chains as they were found, around code whose graph no backward pass will walk."""
    before = [(chain, chain.token) for chain in open_chains(scopes)]
    try:
        yield
    finally:
        for chain, token in before:
            chain.token = token
