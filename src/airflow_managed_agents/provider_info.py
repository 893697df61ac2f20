"""What Airflow reads when it discovers providers."""

from importlib.resources import files
from typing import Any

import yaml


def get_provider_info() -> dict[str, Any]:
    """Return ``provider.yaml``, the one source of this provider's metadata."""
    info: dict[str, Any] = yaml.safe_load(files(__package__).joinpath("provider.yaml").read_text("utf-8"))
    return info
