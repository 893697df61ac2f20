"""What the operators share: options, templated toolsets, the journal, stopping, and which errors skip retries."""

from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, get_args

import jinja2
from airflow.sdk import BaseOperator, Context
from airflow.sdk.bases import operator
from airflow.sdk.configuration import conf
from airflow.sdk.definitions.mappedoperator import MappedOperator
from airflow.sdk.exceptions import AirflowFailException, AirflowTaskTimeout, TaskAwaitingInput, TaskDeferred

from airflow_managed_agents.exceptions import JournalUnavailable, WorkflowError
from airflow_managed_agents.operators.retry_after import NoSoonerThan
from airflow_managed_agents.operators.xcom_row import XComRow, has_jinja
from airflow_managed_agents.options import (
    Options,
    ResourceLimits,
    Toolsets,
    WorkflowTool,
    as_entries,
    check_deferral,
    picked,
)
from airflow_managed_agents.replay.events import Event, Observer, OnClear, RunEnded
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.threads import BlockingRunner, Stopped
from airflow_managed_agents.toolsets import leaves
from airflow_managed_agents.toolsets.failures import Bucket, classify_by_type

if TYPE_CHECKING:
    from airflow_managed_agents.engine.deferral.waking import News
    from airflow_managed_agents.engine.run import Host, Run
    from airflow_managed_agents.inspection.account import Usage
    from airflow_managed_agents.journal.store import Keeping
    from airflow_managed_agents.operators.segment import Segment
    from airflow_managed_agents.operators.usage import CountingJournal
    from airflow_managed_agents.tools.catalog import Catalog

T = TypeVar("T")

#: The ``next_method`` of a deferred task, and what Airflow puts in its place when the trigger has not fired.
_WOKEN, _TRIGGER_FAILED = "managed_agents_woken", "__fail__"
#: The arguments that hold clients, locks, functions or classes. They can be neither deep-copied nor serialized.
_LIVE_ARGUMENTS = ("toolsets", "on_event", "row_type")
#: The template fields that are settings. Any other may hold a prompt or an input.
_PUBLIC_FIELDS = ("llm_conn_id", "model_id", "usage_limits")
_DATABASE_BACKEND = "airflow.state.metastore.MetastoreBackend"


@dataclass(frozen=True, eq=False)
class _Live:
    """
    Carries such an argument in a mapped task.

    Airflow stores the ``str()`` of each of a mapped task's arguments. One that holds a memory address would make a
    new version of the Dag at every parse.
    """

    value: Any

    def __repr__(self) -> str:
        return "<defined in the Dag file>"

    def __deepcopy__(self, memo: object) -> Self:
        return self


def mappable(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return an operator's arguments in a form that a mapped task can hold."""
    return {name: _Live(unwrapped(value)) if name in _LIVE_ARGUMENTS else value for name, value in arguments.items()}


def unwrapped(argument: Any) -> Any:
    """Undo :func:`mappable` for one argument."""
    return argument.value if isinstance(argument, _Live) else argument


class BaseWorkflowOperator(BaseOperator):
    """``AgentWorkflowOperator`` describes the arguments."""

    shallow_copy_attrs: ClassVar[Sequence[str]] = _LIVE_ARGUMENTS  # type: ignore[misc]
    ui_color = "#dcebfa"
    _mapped_arguments: _Live | None = None
    _usage: "Usage | None" = None
    _segment: "Segment | None" = None
    _journal_keeping: "Keeping" = "events"

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Only here are a map index's arguments as Airflow gave them, before a subclass or default_args has added any.
        self = super().__new__(cls)
        if kwargs.get("_airflow_from_mapped"):
            vars(self)["_mapped_arguments"] = _Live({**kwargs, "op_kwargs": {**kwargs.get("op_kwargs", {})}})
        return self

    def __init__(
        self,
        *,
        toolsets: Toolsets,
        durable: bool = False,
        on_clear: OnClear = "auto",
        deferrable: bool | None = None,
        defer_after: float = 60,
        poll_interval: float = 30,
        max_calls: int = Options.max_calls,
        max_concurrency: int = Options.max_concurrency,
        max_tokens: int | None = None,
        throttle_wait: float = Options.throttle_wait,
        call_retries: int = Options.call_retries,
        give_up_after: int | None = None,
        max_failures: float | None = Options.max_failures,
        on_event: Observer | None = None,
        resource_limits: ResourceLimits = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if on_clear not in get_args(OnClear):
            raise ValueError(f'on_clear must be "auto", "resume" or "restart", not {on_clear!r}.')
        if not isinstance(durable, bool):
            raise ValueError(f"durable must be True or False, not {durable!r}.")
        self.toolsets: Toolsets = unwrapped(toolsets)
        self.durable = durable
        self.on_clear = on_clear
        check_deferral(deferrable, defer_after, poll_interval, durable=durable)
        self._was_told_to_defer = deferrable
        by_default = durable and conf.getboolean("operators", "default_deferrable", fallback=False)
        self.deferrable = by_default if deferrable is None else deferrable
        self.defer_after = defer_after
        self.poll_interval = poll_interval
        self.max_calls = max_calls
        self.max_concurrency = max_concurrency
        self.max_tokens = max_tokens
        self.throttle_wait = throttle_wait
        self.call_retries = call_retries
        self.give_up_after = give_up_after
        self.max_failures = max_failures
        self.on_event: Observer | None = unwrapped(on_event)
        self.resource_limits = resource_limits
        self._runner: BlockingRunner[Any] | None = None
        self._killed = False
        self._options()
        self._entries()

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        mapped = operator.partial(cls, **kwargs)
        mapped.kwargs.update(mappable(mapped.kwargs))
        return mapped

    def on_kill(self) -> None:
        self._killed = True
        if self._runner:
            self._runner.stop()

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        from airflow_managed_agents.engine.deferral.waking import News

        if next_method == _WOKEN:
            event = (next_kwargs or {}).get("event") or {}
            news = News(event.get("why", "timer"), event.get("running", ()))
            if not self._begin_segment(context, news):
                raise WorkflowError(
                    "This task's journal was deleted or has expired while it was deferred. Check what the agents have "
                    "done, since nothing now keeps a call from being sent again. Then clear the task."
                )
        # A trigger that has failed or timed out would otherwise cost a retry.
        elif not (next_method == _TRIGGER_FAILED and self._begin_segment(context, News("unwatched"))):
            return super().resume_execution(next_method, next_kwargs, context)
        self.durable = True
        return self.execute(context)  # A subclass may have more to do in it.

    def _begin_segment(self, context: Context, news: "News | None" = None) -> bool:
        """Return false if there is no try to go on with."""
        from airflow_managed_agents.operators.outset import Outset
        from airflow_managed_agents.operators.place import place_of
        from airflow_managed_agents.operators.segment import Segment

        if (place := place_of(context)) is None:
            return False
        outset = Outset(place.store, place.shelf, place.try_number)
        if news and not outset.load():
            return False
        self._segment = Segment(outset, news, self.execution_timeout)
        return True

    @property
    def _is_woken(self) -> bool:
        return bool(self._segment and self._segment.news)

    def _at_outset(self, name: str, fresh: Callable[[], T]) -> T:
        return self._segment.outset.keep(name, fresh) if self._segment else fresh()

    def _entries(self) -> list[WorkflowTool]:
        entries = as_entries(self.toolsets, durable=self.durable)
        return self._segment.entries(entries) if self._segment else entries

    def _options(self) -> Options:
        return picked(Options, vars(self)).check_for(durable=self.durable)

    def _run_script(self, context: Context, script_for: Callable[["Catalog"], tuple[Script, Mapping[str, Any]]]) -> Any:
        """Run a hand-written script, which ``script_for`` returns with its inputs."""
        from airflow_managed_agents.engine.run import open_run  # Dag files need no engine to be parsed.

        async def main(host: "Host") -> Any:
            async with open_run(self._entries(), self._options(), host, keeping=self._journal_keeping) as run:
                fresh, names = partial(script_for, run.scope.catalog), run.scope.catalog.names
                return await self._play(run, *(self._segment.script(fresh, names) if self._segment else fresh()))

        return self._with_usage(context, lambda: self._run_blocking(main(self._host(context))))

    async def _play(self, run: "Run", script: Script, inputs: Mapping[str, Any]) -> Any:
        return await run.script(script, inputs)

    def _with_usage(self, context: Context, work: Callable[[], Any]) -> Any:
        """Do a try's work, and then publish what the task instance has used, however that ended."""
        from airflow_managed_agents.inspection.account import Usage

        if self.deferrable and not self._is_woken:
            self._begin_segment(context)
        self._usage, result, publishes = Usage(), None, True
        try:
            result = work()
        except (TaskAwaitingInput, TaskDeferred, JournalUnavailable):
            # Airflow takes each XCom once. It is left to the rest of this try, or to a worker that has replaced this.
            publishes = False
            raise
        finally:
            if publishes:
                self._publish_usage(context, result)
        return result

    def _publish_usage(self, context: Context, result: Any) -> None:
        from airflow_managed_agents.operators.usage import KEY, publish

        assert self._usage
        try:
            if not (self._usage.knows_earlier or self._killed) and (journal := self._journal(context)):
                journal.count_earlier()
            publish(self._usage, self, context, result)
        except Exception as error:  # The work has been paid for, and its result or its own error matters more.
            self.log.warning("The XCom %s could not be stored: %r", KEY, error)

    def _run_blocking(self, main: Coroutine[Any, Any, Any]) -> Any:
        """Run a workflow until it ends or defers, and turn an error that no retry can mend into Airflow's own."""
        from airflow_managed_agents.engine.outcome import Deferring

        self._runner = runner = BlockingRunner[Any]()
        if self._killed:
            runner.stop()
        try:
            if isinstance(result := runner.run(main), Deferring) and self._segment:
                self._segment.defer(self, result, self.poll_interval, _WOKEN)
            return result
        except AirflowFailException:
            raise
        except Exception as error:
            if isinstance(error, Stopped) and self._segment and self._segment.is_out_of_time:
                raise AirflowTaskTimeout("The try has used up its execution_timeout, deferrals included.") from None
            if classify_by_type(error).bucket is Bucket.TRANSIENT:
                raise
            raise AirflowFailException(f"{type(error).__name__}: {error}") from error
        finally:
            self._runner = None

    def _host(self, context: Context) -> "Host":
        # Imported here, so that parsing a Dag file loads neither the engine nor Monty.
        from airflow_managed_agents.engine.run import Host
        from airflow_managed_agents.observe.metrics import Metrics
        from airflow_managed_agents.observe.spans import Spans

        observers: list[Observer] = [Metrics(), Spans(f"{self.dag_id}.{self.task_id}"), self._pass_on_retry_after]
        observers += [self._usage] if self._usage else []
        host = Host(context=context, logger=self.log, observers=observers)
        if (journal := self._journal(context)) is None:
            if self.durable:
                raise WorkflowError("durable=True needs Airflow's task state store. Run the task through Airflow.")
            return host
        if not self.durable:
            journal.count_earlier()
        if _confirms(ti := context["ti"]):
            self.on_success_callback = [lambda context: journal.confirm(), *self.on_success_callback]
        return replace(
            host,
            journal=journal,
            durable=self.durable,
            try_number=ti.try_number,
            max_tries=ti.max_tries,
            retries=self.retries,
            on_clear=self.on_clear,
            check_catalog=_check_deployment,
            defer_after=self.defer_after if self.deferrable else None,
            woken=self._segment.news if self._segment else None,
            deadline=self._segment.deadline if self._segment else host.deadline,
        )

    def _journal(self, context: Context) -> "CountingJournal | None":
        from airflow_managed_agents.inspection.account import Usage
        from airflow_managed_agents.operators.place import place_of
        from airflow_managed_agents.operators.usage import CountingJournal

        if (place := place_of(context)) is None:
            return None
        given = self._usage or Usage(), place.store, place.task, place.try_number
        confirms = _confirms(context["ti"])
        return CountingJournal(*given, durable=self.durable, confirms=confirms, woken=self._is_woken, shelf=place.shelf)

    def _pass_on_retry_after(self, event: Event) -> None:
        # Airflow reads the policy from this very object, once the task has raised.
        if isinstance(event, RunEnded) and event.retry_after:
            self.retry_policy = NoSoonerThan(event.retry_after, self)

    def _do_render_template_fields(
        self,
        parent: Any,
        template_fields: Iterable[str],
        context: Context,
        jinja_env: jinja2.Environment,
        seen_oids: set[int],
    ) -> None:
        from airflow_managed_agents.journal.settings import encrypts

        # This hook, unlike render_template_fields, also runs for a mapped task. `toolsets` is no template field,
        # since its repr would change the Dag's hash at every parse.
        row = self._xcom_row(context) if parent is self else None
        if row:
            seen_oids = row.spared(seen_oids)
            for name in row.lookalikes():
                self.log.warning(
                    "%s came from an XCom, so what looks like a template in it is not rendered. If it is meant as "
                    "one, move it to partial(), or render it in the upstream task.",
                    name,
                )
        if parent is self:
            seen_oids = self._before_rendering(seen_oids)
        if parent is self and encrypts():
            self._render_privately(list(template_fields), context, jinja_env, seen_oids)
        else:
            super()._do_render_template_fields(parent, template_fields, context, jinja_env, seen_oids)

        def render(toolset: object) -> None:
            names = leaves.template_fields(toolset)
            if row and has_jinja([getattr(toolset, n) for n in names]) and row.may_have_written("toolsets", context):
                self.log.warning("toolsets was built from an XCom that holds template syntax, so it is not rendered.")
            else:
                self._do_render_template_fields(toolset, names, context, jinja_env, seen_oids)

        if parent is self:
            self.toolsets = [entry.rendered(render) for entry in self._entries()]

    def _before_rendering(self, spared: set[int]) -> set[int]:
        """Take the ids of the objects that are not to be rendered, and return them with any that a subclass adds."""
        return spared

    def _render_privately(
        self, names: list[str], context: Context, jinja_env: jinja2.Environment, seen_oids: set[int]
    ) -> None:
        """Airflow would log a value that fails to render, and store every field that ``template_fields`` names."""
        from airflow_managed_agents.observe.privacy import withholding

        for name in names:
            value = getattr(self, name)
            try:
                with withholding(True):
                    if callable(value):
                        setattr(self, name, value(context=context, jinja_env=jinja_env))
                    else:
                        setattr(self, name, self.render_template(value, context, jinja_env, seen_oids))
            except Exception as error:
                error.add_note(f"While rendering {name}.")
                raise
        if hidden := [name for name in names if name not in (*_PUBLIC_FIELDS, "withheld")]:
            self.withheld = f"{', '.join(hidden)}: not stored while [managed_agents] encryption_keys is set."
            self.template_fields = (*(name for name in names if name in _PUBLIC_FIELDS), "withheld")

    def _xcom_row(self, context: Context) -> XComRow | None:
        dag, map_index = self.get_dag(), getattr(context.get("ti"), "map_index", None)
        mapped = dag.task_dict.get(self.task_id) if dag else None
        if not (self._mapped_arguments and isinstance(mapped, MappedOperator)) or map_index is None or map_index < 0:
            return None
        return XComRow(mapped, self._mapped_arguments.value, map_index)


def _confirms(ti: object) -> bool:
    """Only Airflow's own runner calls back. A test that calls ``execute`` has nothing more to fail the task."""
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    return isinstance(ti, RuntimeTaskInstance) and not _cleared_on_success()


def _cleared_on_success() -> bool:
    return bool(conf.getboolean("state_store", "clear_on_success", fallback=False))


def _check_deployment(catalog: "Catalog") -> list[str]:
    """Refuse, or return warnings about, Airflow settings that undermine at-most-once calls."""
    if not catalog.at_most_once:
        return []
    if conf.get("workers", "state_store_backend", fallback=None):
        raise WorkflowError(
            "at_most_once cannot be used with a custom [workers] state_store_backend: Airflow's REST API then "
            "returns references, not values, so an unknown outcome could not be settled. Unset it for this worker."
        )
    warnings = []
    if conf.get("state_store", "backend", fallback=_DATABASE_BACKEND) != _DATABASE_BACKEND:
        warnings.append(
            "[state_store] backend is a custom one, which Airflow's REST API does not read. So `managed-agents` "
            "cannot see this journal: settle an unknown outcome in the task's Agent calls tab."
        )
    if _cleared_on_success():
        warnings.append(
            "[state_store] clear_on_success is on, so Airflow deletes this journal when the task succeeds. "
            "Clearing the task after that would repeat its at-most-once calls."
        )
    return warnings
