import pytest

from tests.blocks.common import small_units


@pytest.fixture
def by_block(ranks):
    """Like `ranks`, with every block gathered by itself."""

    def run(size, job):
        def wrapped(world):
            with small_units():
                return job(world)

        return ranks(size, wrapped)

    return run
