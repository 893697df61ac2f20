"""What a user can set on a model's tool, checked when the Dag is parsed."""

import re
from dataclasses import dataclass

from pydantic_ai.usage import UsageLimits

#: Far lower than for a script that a person wrote, since nobody has counted this one's calls.
MAX_CALLS = 50


@dataclass(frozen=True, kw_only=True)
class Settings:
    """``WorkflowToolset`` describes each."""

    tool_name: str = "run_workflow"
    max_retries: int = 3
    defer_loading: bool = False
    forward_usage: bool = True
    inherit_model: bool = False
    sub_agent_usage_limits: UsageLimits | None = None
    inline_agents: bool = False
    background: bool = False

    def __post_init__(self) -> None:
        # Model providers allow 64 characters, and the status tool's name is longer by its suffix.
        if not isinstance(self.tool_name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,57}", self.tool_name):
            raise ValueError(f"tool_name must be 1 to 57 letters, digits, _ or -, not {self.tool_name!r}.")
        if isinstance(self.max_retries, bool) or not isinstance(self.max_retries, int) or self.max_retries < 0:
            raise ValueError(f"max_retries must be an integer of at least 0, not {self.max_retries!r}.")
        if not isinstance(self.sub_agent_usage_limits, UsageLimits | None):
            raise TypeError(f"sub_agent_usage_limits must be a UsageLimits, not {self.sub_agent_usage_limits!r}.")
        for name in ("defer_loading", "forward_usage", "inherit_model", "inline_agents", "background"):
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {value!r}.")

    @property
    def status_tool_name(self) -> str:
        return f"{self.tool_name}_status"
