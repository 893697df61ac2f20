"""The JSON envelopes in which agents commonly put an answer."""

from collections.abc import Collection
from typing import Any

from airflow_managed_agents.toolsets._replies.frameworks.states import (
    answer_in_state,
    check_state,
    is_state,
)
from airflow_managed_agents.toolsets._replies.frameworks.strands import is_message
from airflow_managed_agents.toolsets._replies.shapes import at, holds_field
from airflow_managed_agents.toolsets._replies.signals import (
    ANSWER_KEYS,
    METADATA_KEYS,
    check_report,
    check_stop_in_data,
    check_stop_reason,
    is_repr,
    sent_a_repr,
)
from airflow_managed_agents.toolsets._replies.usage import add_usage
from airflow_managed_agents.toolsets.call import AgentCall


def unwrap(value: Any, call: AgentCall, fields: Collection[str] = (), *, inner: bool = False, pick: bool = True) -> Any:
    """
    Take the answer out of its envelope. Data that is no known envelope is returned whole.

    Without ``pick`` a framework's state is only checked and counted, as for a ``read_answer``.
    """
    if is_state(value):
        answer = answer_in_state(value, call, fields) if pick else check_state(value, call, fields)
        _count_if_nothing_has(value, call)
        return answer
    check_report(value, inner=inner)
    check_state(value, call, fields)  # Some results are checked, though no answer is picked from them.
    if isinstance(value, str) and not inner and is_repr(value):
        raise sent_a_repr()
    if isinstance(value, str) and value.startswith("[{'id': 'v1:"):  # An interrupted Strands result, as text.
        check_stop_reason("interrupt")
    if not isinstance(value, dict):
        return value
    answer, keys = value, [key for key in ANSWER_KEYS if key in value]
    if len(keys) == 1 and (not inner or is_message(value[keys[0]])):
        alone = value.keys() - keys <= METADATA_KEYS
        held = unwrap(
            value[keys[0]], call, [name for name in fields if name != keys[0]], inner=True, pick=pick and alone
        )
        # If output_type has the field "answer", then {"answer": "42"} is the data itself. It is an envelope only
        # if that field comes again inside it, as in {"answer": {"answer": "42"}}.
        if alone and (keys[0] not in fields or holds_field(held, keys[0])):
            answer = held
        else:
            call.parts.last_message = None
    _count_if_nothing_has(value, call)
    if answer is value:
        check_stop_in_data(value, fields)
    else:
        check_stop_reason(value.get("stop_reason") or value.get("stopReason"), answer)
    return answer


def _count_if_nothing_has(value: Any, call: AgentCall) -> None:
    if not (call.input_tokens or call.output_tokens):
        add_usage(at(value, "usage"), call)
