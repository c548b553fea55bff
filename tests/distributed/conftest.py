import pytest


@pytest.fixture(scope="session")
def jobs(tiny, tmp_path_factory):
    from tests.distributed.jobs import Jobs

    return Jobs(tiny, tmp_path_factory)
