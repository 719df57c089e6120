import pytest

from tests.integration.worker_pool import THREE_RANK_POOL, WORKER_POOL


@pytest.fixture(scope="package", autouse=True)
def _stop_worker_pool():
    yield
    WORKER_POOL.stop()
    THREE_RANK_POOL.stop()
