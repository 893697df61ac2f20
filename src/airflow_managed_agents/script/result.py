"""Takes a finished script's result out of the sandbox. See ``runtime/ending.py``."""

from typing import Any

from airflow_managed_agents.script.sandbox import Sandbox
from airflow_managed_agents.text import one_line
from airflow_managed_agents.values import NotPlain, size_of, to_plain


async def take_result(sandbox: Sandbox, most_bytes: float) -> Any:
    """Return it as JSON data, or raise ``NotPlain``. A script can spoil what it hands over, or never stop."""
    root: list[Any] = [None]
    problem = None
    try:
        while piece := await sandbox.evaluate("_wf_ending_next_piece()"):
            (*path, last), value, is_first, found = piece
            problem, container = problem or found, root
            if (most_bytes := most_bytes - size_of(value)) < 0:
                raise NotPlain("The result, written out, is larger than resource_limits['max_memory']. Return less")
            for key in path:
                container = container[key]
            if is_first:
                container[last] = value
            elif isinstance(value, dict):
                container[last].update(value)
            else:
                container[last] += value
    except NotPlain:
        raise
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        problem = str(error)
    result = to_plain(root[0], "The result", strict=True)
    if problem:
        raise NotPlain(f"The result cannot be JSON ({one_line(str(problem))}). Convert it, as with list(...)")
    return result
