"""The Claude Agent SDK's messages. Its command-line program is replaced, so the script is that program's lines."""

import asyncio
import json

from claude_agent_sdk import Transport, query

from recorders.hosting import PROMPT, returned, streamed

USAGE = {"input_tokens": 4, "cache_read_input_tokens": 15, "cache_creation_input_tokens": 5, "output_tokens": 8}


class Program(Transport):
    def __init__(self, lines):
        self.script, self.lines = lines, asyncio.Queue()

    async def write(self, data):
        if (line := json.loads(data))["type"] == "control_request":
            reply = {"subtype": "success", "request_id": line["request_id"], "response": {}}
            self.lines.put_nowait({"type": "control_response", "response": reply})
        else:
            for each in (*self.script, None):
                self.lines.put_nowait(each)

    async def read_messages(self):
        while line := await self.lines.get():
            yield line

    def is_ready(self):
        return True

    async def connect(self):
        pass

    close = end_input = connect


def says(*blocks, **more):
    content = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
    return {"type": "assistant", "message": {"model": "claude", "content": content}, **more}


def result(subtype="success", **more):
    counts = {"duration_ms": 9, "duration_api_ms": 7, "num_turns": 2, "usage": USAGE}
    return {"type": "result", "subtype": subtype, "is_error": subtype != "success", "session_id": "s", **counts, **more}


def api_error(kind, status, words):
    return [says(words, error=kind), result(is_error=True, result=words, api_error_status=status)]


ADD = {"id": "t1", "name": "add", "input": {"a": 2, "b": 3}}
START = [
    {"type": "system", "subtype": "init", "session_id": "s", "tools": ["add"]},
    says("Let me add.", {"type": "tool_use", **ADD}),
    {"type": "user", "message": {"content": [{"type": "tool_result", "tool_use_id": "t1", "content": "5"}]}},
]
ANSWER = [says("The sum is 5"), result(result="The sum is 5", stop_reason="end_turn", terminal_reason="completed")]
NEAR_LIMIT = {"type": "rate_limit_event", "rate_limit_info": {"status": "allowed_warning"}}
DELTA = {"type": "stream_event", "event": {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "T"}}}
ENDINGS = {
    "tool": ANSWER,
    "partial": [*({**line, "uuid": "u", "session_id": "s"} for line in (NEAR_LIMIT, DELTA)), *ANSWER],
    "subagent_fails": [says("API Error", error="server_error", parent_tool_use_id="t1"), *ANSWER],
    "structured": [result(result="", structured_output={"total": 5}, stop_reason="tool_use")],
    "denied": [ANSWER[0], ANSWER[1] | {"permission_denials": [{"tool_name": "Bash"}]}],
    "max_turns": [result("error_max_turns", stop_reason="tool_use")],
    "filtered": [result(result="Sorry.", stop_reason="refusal")],
    "crash": [result("error_during_execution", errors=["no model"])],
    "aborted": [result(result="The sum", terminal_reason="aborted_streaming")],
    "interrupt": [result(result="Let me add.", deferred_tool_use=ADD)],
    "throttle": api_error("rate_limit", 429, "API Error: Request rejected. Please try again in 7s."),
    "outage": api_error("server_error", 529, "API Error: Overloaded"),
}


async def record():
    for name, ending in ENDINGS.items():
        yield name, await streamed(query(prompt=PROMPT, transport=Program(START + ending)))
    for name in ("tool", "max_turns"):
        messages = [message async for message in query(prompt=PROMPT, transport=Program(START + ENDINGS[name]))]
        yield f"result_{name}", await returned(messages[-1])
    yield "list_max_turns", await returned(messages)
