import pytest

from tests.support.tries import TableTask


@pytest.fixture
def table(tmp_path):
    return lambda script, *agents, **options: TableTask(script, list(agents), tmp_path, **options)
