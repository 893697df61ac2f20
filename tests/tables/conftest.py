import pytest

from airflow_managed_agents.tables.source import Source


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def read(save):
    """The values of a file with this content."""
    return lambda content, name="t.csv", **options: [row.value for row in Source(save(name, content), **options)]
