import pytest

from tests.integrations.common import fresh_accelerate


@pytest.fixture
def accelerate_ranks(ranks):
    """As `ranks`, for a job that makes an `Accelerator`."""
    return lambda size, job: ranks(size, lambda world: fresh_accelerate()(job)(world))
