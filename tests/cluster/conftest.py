"""These tests need PostgreSQL, Redis and Celery, so they run only when asked for by path: ``make test-cluster``."""

from pathlib import Path

HERE = Path(__file__).parent


def pytest_ignore_collect(config):
    asked = (config.invocation_params.dir / argument.partition("::")[0] for argument in config.args)
    return None if any(path.resolve().is_relative_to(HERE.resolve()) for path in asked) else True
