"""What the built-in vendor toolsets share: one client per connection, and errors that name the fix."""

import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Generic, TypeVar, cast

from airflow.sdk import Connection
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, RunLost, TerminalAgentError
from airflow_managed_agents.threads import in_thread, supervisor_lock
from airflow_managed_agents.toolsets._http.stages import at_its_stage
from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset
from airflow_managed_agents.toolsets.call import AgentCall, RunStatus, current_call
from airflow_managed_agents.toolsets.common_ai import ref_of
from airflow_managed_agents.toolsets.failures import Bucket, Failure

Client = TypeVar("Client")
T = TypeVar("T")

_SECOND_LOOK_SECONDS = 1.0
_SERVED_BY = {"reattach": "_collect", "cancel": "_stop", "poll": "_look"}


class VendorToolset(BaseManagedAgentToolset, Generic[Client]):
    """
    A toolset over a vendor provider's hook.

    A subclass builds a client, sends one request with it, and classifies its SDK's errors. This class turns
    each classified error into the exception of its bucket; a transient one is left as it is.
    """

    #: The extra that installs the vendor's provider.
    extra: ClassVar[str]
    #: The attribute that holds the connection's id, as on Airflow's hooks.
    conn_name_attr: ClassVar[str]

    _confirms_completion = True
    _client: Client | None = None

    @staticmethod
    @abstractmethod
    def _classify(error: BaseException) -> Failure | None:
        """Sort an error of the vendor's SDK or of the network. ``None`` leaves it to its type."""

    @abstractmethod
    def _connect(self) -> Client:
        """Import the SDK and build a thread-safe client from the hook. Blocking; called once."""

    @abstractmethod
    async def _send(self, client: Client, call: AgentCall) -> Any:
        """Send ``call.prompt`` in one request and return the answer."""

    async def _collect(self, client: Client, call: AgentCall, run_id: str) -> Any:
        """Return the answer of a run that an earlier try started, or raise ``RunLost``."""
        return await super().reattach(run_id)

    async def _stop(self, client: Client, run_id: str) -> bool | None:
        """Cancel a run, as ``cancel`` says."""
        return None

    async def _look(self, client: Client, run_id: str) -> RunStatus:
        """Ask once how a run stands."""
        return await super().poll(run_id)

    async def _end_session(self, client: Client, session: str) -> None:
        """Stop a billed session."""

    def _payload(self, call: AgentCall) -> Any:
        """What the request carries of the call. It does no I/O, so a fake runs it too, and meets the same refusals."""
        return call.prompt

    @property
    def conn_id(self) -> str | None:
        """The Airflow connection's id. ``None`` asks for the machine's own credentials."""
        return cast("str | None", getattr(self, self.conn_name_attr))

    @property
    def _output_fields(self) -> Collection[str]:
        """The ``output_type``'s fields, which a reader must not take for an envelope around the answer."""
        output = self.current_call.output or self._output
        return list(output.schema.get("properties", ())) if output else []

    def classify(self, error: BaseException) -> Failure:
        return at_its_stage(self._classify(error) or super().classify(error), error)

    def _arguments_named(self, *names: str) -> dict[str, Any]:
        """For ``polling_arguments``: these, and what every toolset needs. Its own description may be private."""
        needed = {"tool_name": self.tool_name, "description": "Polls runs.", self.conn_name_attr: self.conn_id}
        return needed | {name: value for name in names if (value := getattr(self, name)) is not None}

    def _offers(self, method: str) -> bool:
        names = (method, _SERVED_BY[method])
        return any(getattr(type(self), name) is not getattr(VendorToolset, name) for name in names)

    def prepare(self) -> None:
        with self._sorted_errors():
            self._connected()

    def check_connection(self) -> None:
        """Raise if the connection does not exist. Unlike :meth:`prepare`, this uses no other templated field."""
        with self._sorted_errors():
            self._require_connection()

    async def invoke(self, prompt: str) -> Any:
        call = self.current_call
        call.prompt = prompt
        token = current_call.set(call)
        try:
            return await self._with_client(lambda client: self._send(client, call))
        finally:
            current_call.reset(token)

    async def reattach(self, run_id: str) -> Any:
        return await self._with_client(lambda client: self._collect(client, self.current_call, run_id))

    async def cancel(self, run_id: str) -> bool | None:
        return await self._with_client(lambda client: self._stop(client, run_id))

    async def poll(self, run_id: str) -> RunStatus:
        return await self._with_client(lambda client: self._look(client, run_id))

    async def end_session(self, session: str) -> None:
        await self._with_client(lambda client: self._end_session(client, session))

    def __getstate__(self) -> dict[str, Any]:
        # Copies use this too. Operators render templates on a copy, which may then name another connection.
        return {**vars(self), "_client": None}

    async def _with_client(self, work: Callable[[Client], Awaitable[T]]) -> T:
        with self._sorted_errors():
            return await work(await in_thread(self._connected) if self._client is None else self._client)

    def _connected(self) -> Client:
        with supervisor_lock:
            if self._client is None:
                try:
                    self._require_connection()
                    self._client = self._connect()
                except ImportError as error:
                    raise TerminalAgentError(
                        f"{type(self).__name__} needs the {self.extra} extra ({error}). Install it with: "
                        f"pip install 'airflow-provider-managed-agents[{self.extra}]'"
                    ) from error
            return self._client

    def _require_connection(self) -> None:
        # Some hooks only warn about a missing connection, and go on with the machine's credentials.
        if self.conn_id is None:
            return
        # Airflow also says "not found" when a secrets backend fails, so a moment's outage gets a second look.
        for pause in (0, _SECOND_LOOK_SECONDS):
            time.sleep(pause)
            with suppress(AirflowNotFoundException):
                Connection.get(self.conn_id)
                return
        raise TerminalAgentError(
            "That connection does not exist, or its secrets backend cannot be reached. Create it in Airflow, or "
            "correct its id."
        )

    @contextmanager
    def _sorted_errors(self) -> Iterator[None]:
        try:
            yield
        except (AgentRejected, AgentFailed, RunLost):
            raise
        except Exception as error:
            failure = self.classify(error)
            message = failure.message or str(error)
            if failure.bucket is Bucket.TERMINAL:
                agent = ref_of(self).name
                raise TerminalAgentError(
                    f"{self.tool_name} (agent {agent}, connection {self.conn_id!r}): {message}",
                    reached=failure.reached,
                    malformed=failure.malformed,
                ) from error
            if failure.bucket is Bucket.REPHRASE:
                raise AgentRejected(message, reached=failure.reached) from error
            if failure.agent_failed:
                raise AgentFailed(message, reached=failure.reached) from error
            raise
