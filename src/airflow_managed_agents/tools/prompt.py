"""How a script calls an agent: what it may pass, and what it gets with ``details=True``."""

import inspect
import re
from datetime import date, time
from decimal import Decimal
from typing import Any, ClassVar, TypedDict

from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.text import one_line
from airflow_managed_agents.tools.base import KEY, CallArguments, Tool, read_key
from airflow_managed_agents.toolsets.parts import Citation, File, Table
from airflow_managed_agents.values import Copier, to_plain

SHARED_CONVERSATION = "shared"
_Parameter = inspect.Parameter
_OPTIONS = ("key", "conversation", "data", "files")
# A one-letter scheme is a Windows drive. `file:` would name the vendor's disk.
_URI = re.compile(r"(?!file:)[a-z][a-z0-9+.-]+://[^\s\x00-\x1f][^\x00-\x1f]*", re.IGNORECASE)


class Details(TypedDict):
    """What a call returns with ``details=True``. ``output`` is what it returns without."""

    output: Any
    citations: list[Citation]
    tables: list[Table]
    files: list[File]
    agent: str
    request_id: str | None
    input_tokens: int
    output_tokens: int


def details_of(output: Any, answered: ev.CallAnswered, agent: str) -> Details:
    """It is made from the record alone, so a replay gives the same. ``agent`` had the call, unless a fallback did."""
    parts = to_plain(answered.parts or {}, "The answer")
    return Details(
        output=output,
        citations=parts.get("citations", []),
        tables=parts.get("tables", []),
        files=parts.get("files", []),
        agent=answered.agent or agent,
        request_id=answered.request_id,
        input_tokens=answered.input_tokens,
        output_tokens=answered.output_tokens,
    )


class PromptTool(Tool):
    """A tool that takes one prompt."""

    signature = inspect.Signature(
        [
            _Parameter("prompt", _Parameter.POSITIONAL_OR_KEYWORD),
            *(KEY.replace(name=name) for name in _OPTIONS),
            KEY.replace(name="details", default=False),
        ]
    )
    TEXT: ClassVar[dict[str, Any]] = {"type": "string"}
    #: Why it takes no files, if it takes none.
    why_no_files: str | None = "this agent has no place for files"

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallArguments:
        given = {"prompt": args[0], **kwargs} if len(args) == 1 else kwargs
        if len(given) != len(args) + len(kwargs) or not {"prompt"} <= given.keys() <= self.signature.parameters.keys():
            self.signature.bind(*args, **kwargs)  # Raises Python's own error. It is too slow to run for every call.
        if not isinstance(prompt := given["prompt"], str):
            raise TypeError(f"the prompt must be a string, not {type(prompt).__name__}. Use json.dumps or str")
        key, conversation = read_key(given.get("key")), self._conversation(given.get("conversation"))
        if key is not None and conversation is not None:
            raise ValueError("a turn of a conversation is identified by the turns before it. Leave out key=")
        if not isinstance(details := given.get("details", False), bool):
            raise TypeError(f"details must be True or False, not {details!r}")
        # The values are a call's identity, so one that has no data or files must not gain these names.
        values: dict[str, Any] = {"prompt": prompt}
        if data := _read_data(given.get("data")):
            values["data"] = data
        if files := _read_files(given.get("files")):
            if self.why_no_files:
                raise ValueError(f"{self.why_no_files}. Leave out files=, and name them in the prompt or in data=")
            values["files"] = files
        return CallArguments(values, key, conversation, details)

    def _conversation(self, name: object) -> str | None:
        if name is None:
            return SHARED_CONVERSATION if self.shared else None
        if not isinstance(name, str) or not name:
            raise TypeError(f"conversation must be a non-empty string, not {name!r}")
        if self.shared:
            raise ValueError("the agent is shared, so it has one conversation. Leave out conversation=")
        if problem := self.why_no_conversation():
            raise ValueError(f"{problem}. Leave out conversation= and put the context in the prompt")
        return name

    @property
    def stub(self) -> str:
        returns = {"string": "str", "object": "dict[str, Any]"}.get(str((self.returns or {}).get("type")), "Any")
        start = f"async def {self.name}(prompt: str, *, {', '.join(f'{name}: Any = None' for name in _OPTIONS)}"
        return f"@overload\n{start}) -> {returns}: ...\n@overload\n{start}, details: bool) -> Any: ..."


class _Data(Copier):
    """A row of a script's inputs may hold dates and Decimals. They are sent as they would be in a result."""

    def other(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, date | time):
            return value.isoformat()
        return str(value) if isinstance(value, Decimal) else super().other(value, path, depth)


def _read_data(data: object) -> Any:
    if not isinstance(data, dict | None):
        raise TypeError(f'data must be a dict, not {type(data).__name__}. Give it a name, as in data={{"rows": rows}}')
    return data and _Data(strict=True).copy(data, "data")


def _read_files(files: object) -> list[str]:
    if not isinstance(files, list | tuple | None):
        raise TypeError(f"files must be a list of URIs, not {type(files).__name__}")
    for file in files or ():
        if not isinstance(file, str) or not _URI.fullmatch(file):
            raise ValueError(
                f"files takes URIs that the vendor can fetch, such as https://, gs:// or s3://, and not "
                f"{one_line(repr(file), 100)}. The worker reads no file"
            )
    return list(files or ())
