"""Takes a finished script's result out of the sandbox. See ``runtime/ending.py``."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from airflow_managed_agents.script.steps import Ending, Raised
from airflow_managed_agents.text import one_line
from airflow_managed_agents.values import NotPlain, size_of, to_plain

#: Runs a snippet among the finished script's variables.
Evaluate = Callable[[str], Any]


def read_ending(evaluate: Evaluate, has_result: object, most_bytes: float) -> Ending:
    ending = Ending()
    try:
        ending.unawaited, crashed = evaluate("_wf_ending_loose_ends()")
        with suppress(TypeError, ValueError):  # The script has overwritten the list.
            ending.crashed = sorted({(int(line), str(kind)) for line, kind in crashed})
        if has_result is not None and not ending.unawaited:
            ending.result = _take_result(evaluate, most_bytes)
    except NotPlain as error:
        ending.problem = f"TypeError: {one_line(str(error))}."
    except (Raised, TypeError, ValueError) as error:
        ending.problem = f"The result could not be handed over. {one_line(str(error))}"
    return ending


def _take_result(evaluate: Evaluate, most_bytes: float) -> Any:
    """Return it as JSON data, or raise ``NotPlain``. A script can spoil what it hands over, or never stop."""
    root: list[Any] = [None]
    problem, goes_on = None, True
    try:
        while goes_on:
            (*path, last), value, is_first, found, goes_on = evaluate("_wf_ending_next_piece()")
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
