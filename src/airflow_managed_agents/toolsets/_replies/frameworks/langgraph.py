"""LangGraph and LangChain: a graph's final state, its stream in any mode, and the events of AWS's template."""

import re
from collections.abc import Hashable
from typing import Any

from airflow_managed_agents.toolsets._replies.frameworks.langchain_messages import (
    MESSAGE_KEYS,
    blocks_of,
    is_langchain_message,
    kind_of,
    stop_reason_of,
    unpacked,
)
from airflow_managed_agents.toolsets._replies.frameworks.transcript import Message, TranscriptReader
from airflow_managed_agents.toolsets._replies.shapes import (
    Json,
    as_list,
    as_object,
    as_objects,
    at,
    first_text,
    other_fields,
)
from airflow_managed_agents.toolsets._replies.signals import (
    ANSWER_KEYS,
    METADATA_KEYS,
    at_a_limit,
    check_own_data,
    failure_in,
    unreadable,
    waits_for_caller,
)

_MODES = ("messages", "updates", "values")
_INTERRUPT, _STRUCTURED = "__interrupt__", "structured_response"
#: What LangGraph's and LangChain's own agents keep in their state.
_STATE_KEYS = {"messages", "remaining_steps", "is_last_step", "jump_to", _STRUCTURED}
_OUT_OF_STEPS = "Sorry, need more steps to process this request."
_EXECUTOR_STOPPED = re.compile(r"Agent stopped due to (max iterations|iteration limit or time limit)\.")
_CALL_BLOCKS = ("tool_call", "tool_call_chunk", "invalid_tool_call")


def is_final_state(value: Any) -> bool:
    """Whether this is what ``invoke`` returns, or the last message of that."""
    return _is_state(value) or is_langchain_message(value)


def check_executor(value: Any) -> None:
    """At its limit, LangChain's older ``AgentExecutor`` puts a sentence of its own where the answer would be."""
    if _EXECUTOR_STOPPED.fullmatch(first_text(value, "output") or ""):
        raise at_a_limit("no steps left")


def _is_state(value: Any) -> bool:
    return _INTERRUPT in as_object(value) or any(map(is_langchain_message, as_list(at(value, "messages"))))


def _is_update(value: Any) -> bool:
    return _has_one_node(value) and any(map(_is_state, value.values()))


def _has_one_node(value: Any) -> bool:
    return len(as_object(value)) == 1 and all(isinstance(update, dict) for update in value.values())


def _changes_nothing(event: Any) -> bool:
    return list(as_object(_without_mode(event)).values()) == [None]


def _is_pair(value: Any) -> bool:
    return len(as_list(value)) == 2 and is_langchain_message(value[0]) and at(value[1], "langgraph_node") is not None


def _is_template_event(value: Any) -> bool:
    if as_object(value).keys() != {"node", "content"} or not isinstance(value["node"], str):
        return False
    return bool(blocks := as_list(value["content"])) and all(first_text(block, "type") for block in blocks)


def _without_mode(event: Any) -> Any:
    """A stream of several modes, or of version 2, names the mode of each event."""
    if len(as_list(event)) == 2 and event[0] in _MODES:
        return event[1]
    return event["data"] if at(event, "type") in _MODES and {"ns", "data"} <= event.keys() else event


class LangGraphReader(TranscriptReader):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._state: Json = {}
        self._last_call: Any = None
        self._tool_failed = self._interleaved = self._updated = False
        #: Whether the state came whole, or its last update had fields of the graph's own.
        self._ends_with_state = False
        #: The fields that several updates wrote, and that a reducer may have added up.
        self._rewritten: set[str] = set()
        #: Whether the last event was a bare message or a whole state, as ``invoke`` returns them.
        self._invoked = False

    @staticmethod
    def opens(event: Any) -> bool:
        data = _without_mode(event)
        return is_final_state(data) or _is_update(data) or _is_pair(data) or _is_template_event(data)

    @staticmethod
    def own_fields(event: Any) -> set[str]:
        return other_fields(event, MESSAGE_KEYS) if is_langchain_message(event) else set()

    def follows(self, event: Any) -> bool:
        """Among updates, one that has no message looks like any object with one key."""
        if _changes_nothing(event):
            return True
        if not _has_one_node(data := _without_mode(event)):
            return False
        if data is not event:
            return "updates" in (at(event, "type"), *as_list(event)[:1])
        return self._updated and data.keys().isdisjoint(METADATA_KEYS.union(ANSWER_KEYS))

    def speaks(self, event: Any) -> bool:
        return not _changes_nothing(event)

    def add(self, event: Any) -> None:
        if at(event, "interrupts"):
            raise waits_for_caller("an interrupt")
        self._invoked = is_final_state(event)
        if _is_pair(data := _without_mode(event)):
            self._add_message(data[0], str(data[1]["langgraph_node"]), data[1].get("langgraph_step"))
        elif is_langchain_message(data):
            self._add_message(data)
        elif _is_template_event(data):
            self._add_template_event(data["node"], data["content"])
        elif _is_state(data):
            self._messages.clear()
            self._state, self._ends_with_state, self._rewritten = data, True, set()
            self._add_messages_of(data)
        elif _has_one_node(data):
            self._add_update(*data.values())
        self._count(usage for message in self._messages.values() for usage in message.usages)

    def check_end(self) -> None:
        self._check_stop_reasons()
        check_own_data({name: self._state[name] for name in sorted(self._own() - {"messages"})}, self._fields)
        if (last := self._last()) is None:
            return
        if last.text == _OUT_OF_STEPS:
            raise at_a_limit("no steps left")
        if self._structured is not None:  # It may have been made from the arguments of the last call.
            next((m for m in reversed(self._messages.values()) if m.kind != "result"), last).check_stop_reason()
        elif last.kind == "call" and not self._concluded:
            self._check_last_call(last)
        elif last.kind == "result" and self._tool_failed and not self._concluded:
            raise failure_in(last.text)

    def answer(self) -> Any:
        if self._is_kept_whole():
            if unsure := sorted(self._rewritten):
                raise unreadable(
                    f"Several of the graph's nodes wrote {unsure[0]!r}, so its updates do not show the final value.",
                    'Stream it in the mode "values", or set read_answer.',
                )
            # The result may be in any of them, so all are kept. A type that names none of them reads the message.
            if self._fields and self._state.keys().isdisjoint(self._fields) and "messages" not in self._own():
                self._call.parts.last_message = self.last_words or None
            return self._state
        self.warn_of_fields(self._own())
        if self._interleaved:
            raise unreadable("The graph's nodes speak in turns, so its messages cannot be told apart.")
        if at(self._structured, "type") == "not_implemented" and at(self._structured, "lc") == 1:
            return self._dumped_structure()
        return super().answer() if self._structured is None else self._structured

    @property
    def _structured(self) -> Any:
        return self._state.get(_STRUCTURED)

    def _own(self, state: Json | None = None) -> set[str]:
        """The graph's own fields. ``messages`` is one if it ends with something that is not LangChain's."""
        state = self._state if state is None else state
        own = state.keys() - _STATE_KEYS - ({"input"} if state.get("input") == self._call.prompt else set())
        return own if all(map(is_langchain_message, as_list(state.get("messages"))[-1:])) else own | {"messages"}

    def _is_kept_whole(self) -> bool:
        return bool(own := self._own()) and (self._ends_with_state or not own.isdisjoint(self._fields))

    def _check_last_call(self, call: Message) -> None:
        """
        With ``bind_tools``, a call's arguments are the result, which the graph or ``read_answer`` takes from it.

        A graph that has paused before its tools looks the same, and words beside the call could pass for an answer.
        """
        if self._invoked and not self._state and len(self._messages) == 1 and not call.in_pieces:
            return
        if not (self._is_kept_whole() or (self._invoked and not call.text.strip())):
            raise waits_for_caller("a tool call")
        self._warn("The graph's last message asks for a tool that has not run.")

    def _dumped_structure(self) -> Any:
        """``dumpd`` keeps only the repr of a pydantic model. The message that it was made from has the data."""
        if self._ends_with("text"):
            return super().answer()
        if [at(self._last_call, "name")] != as_list(self._structured.get("id"))[-1:]:
            raise unreadable("The graph's structured_response came as a Python repr.", "Have it return JSON data.")
        return self._last_call.get("args")

    def _add_update(self, update: Json) -> None:
        said = update.get("messages") or []
        update = update | {"messages": said if isinstance(said, list) else [said]}
        for name in (own := self._own(update)) & self._state.keys() - {"messages"}:
            if update[name] != self._state[name] and not isinstance(update[name], str | bool | None):
                self._rewritten.add(name)
        self._state = self._state | update | {"messages": as_list(self._state.get("messages")) + update["messages"]}
        self._updated = True
        if own or said or _STRUCTURED in update:
            self._ends_with_state = bool(own)
        self._add_messages_of(update)

    def _add_messages_of(self, state: Json) -> None:
        if _INTERRUPT in state:
            raise waits_for_caller("an interrupt")
        for message in self._of_this_turn(list(filter(is_langchain_message, as_list(state.get("messages"))))):
            self._add_message(message)

    def _of_this_turn(self, messages: list[Any]) -> list[Any]:
        """A thread's state also holds its earlier turns, and a graph may add prompts of its own to this one."""
        prompts = {i: unpacked(each)["content"] for i, each in enumerate(messages) if unpacked(each)["type"] == "human"}
        ours = [index for index, prompt in prompts.items() if prompt == self._call.prompt]
        return messages[max(ours or prompts, default=0) :]

    def _add_message(self, dump: Any, node: str = "", step: Any = None) -> None:
        fields = unpacked(dump)
        if fields["type"] == "remove":
            return
        in_pieces = fields["type"].endswith("Chunk")
        key: Hashable = first_text(fields, "id") or (node if in_pieces else len(self._messages))
        message = self._messages.setdefault(key, Message(author=node, step=step if isinstance(step, int) else None))
        if not in_pieces:  # With several modes, a message comes again whole after its pieces.
            message.pieces, message.usages = [], []
        if message.kind == "text" or not in_pieces:
            message.kind = kind_of(fields)
        message.in_pieces, message.stop_reason = in_pieces, stop_reason_of(fields) or message.stop_reason
        if usage := fields.get("usage_metadata"):
            message.usages.append(usage)
        self._last_call = next(reversed(as_objects(fields.get("tool_calls"))), self._last_call)
        self._tool_failed = fields.get("status") == "error"
        self._add_blocks(message, blocks_of(fields["content"]))

    def _add_template_event(self, node: str, blocks: list[Json]) -> None:
        """These have no message ids, so a message ends where its node calls a tool or another node speaks."""
        asks, last = any(block["type"] in _CALL_BLOCKS for block in blocks), self._last()
        if not (asks or any(first_text(block, "text") for block in blocks)) and last and last.kind == "call":
            return
        if last is None or last.author != node or (last.kind == "call" and not asks):
            self._interleaved |= any(message.author == node for message in self._closing())
            is_result = node == "tools" and self._ends_with("call")  # LangChain's name for the node that runs them.
            last = self._messages[len(self._messages)] = Message("result" if is_result else "text", node)
        if asks:
            last.kind = "call"
        self._add_blocks(last, blocks)

    def _add_blocks(self, message: Message, blocks: list[Json]) -> None:
        message.pieces += [first_text(block, "text") or "" for block in blocks if block.get("type") == "text"]
        for block in blocks if message.kind in ("text", "call") else ():
            for source in as_objects(block.get("annotations")) + as_objects(block.get("citations")):
                self._cite(source)
            if block.get("type") in ("image", "audio", "video", "file"):
                name = first_text(block.get("extras"), "filename") or first_text(block, "file_id")
                self._attach(
                    name, first_text(block, "mime_type"), first_text(block, "url"), first_text(block, "base64")
                )
