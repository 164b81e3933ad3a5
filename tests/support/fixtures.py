"""Fixtures that several test files share. A file that needs other workers defines its own `cluster`."""

import pytest

from tests.support.cluster import Cluster
from tests.support.models import tiny_model
from tests.support.postgres import PostgresServer


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """One simulated worker, and no router yet."""
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        cluster.add_worker()
        yield cluster


@pytest.fixture
def start_router(cluster):
    """As `cluster.add_router`, but the router ends with the test, and does not go on probing the workers."""
    routers = []

    def start(*flags, workers):
        routers.append(cluster.add_router(*flags, workers=workers))
        return routers[-1]

    yield start
    for router in routers:
        router.kill()


@pytest.fixture(scope="module")
def postgres():
    with PostgresServer() as server:
        yield server
