import pytest

from tests.cache.worker import Worker


@pytest.fixture
def worker():
    with Worker() as worker:
        yield worker
