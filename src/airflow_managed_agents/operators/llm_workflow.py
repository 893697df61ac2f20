"""The operator whose script a model writes."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.providers.common.ai.hooks.pydantic_ai import PydanticAIHook
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowNotFoundException
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.exceptions import UserError
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import UsageLimits

from airflow_managed_agents.authoring.settings import MAX_CALLS, Settings
from airflow_managed_agents.authoring.toolset import refuse_nesting
from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.masking import masked
from airflow_managed_agents.operators.base import BaseWorkflowOperator
from airflow_managed_agents.options import picked
from airflow_managed_agents.text import composed, quoted
from airflow_managed_agents.toolsets.common_ai import coerce_usage_limits

if TYPE_CHECKING:
    from airflow_managed_agents.authoring.gate import Gate
    from airflow_managed_agents.operators.approval import Approval

__all__ = ["LLMWorkflowOperator"]

_MODEL_FIELDS = ("llm_conn_id", "model_id", "system_prompt", "model_settings", "usage_limits")


class LLMWorkflowOperator(BaseWorkflowOperator):
    """
    Has a model write and run sandboxed scripts over agents, and returns the model's final output as the task's XCom.

    A script's errors go back to the model. A transient failure of an agent or of the model lets Airflow retry the
    task; a terminal one, a spent ``usage_limits`` and a model that runs out of ``max_retries`` fail it with no retry.

    :param prompt: What the model is to do. Templated.
    :param llm_conn_id: A common.ai ``pydanticai`` connection. Templated.
    :param model_id: Replaces the connection's model. Templated.
    :param system_prompt: The model's instructions. Templated.
    :param output_type: The type of the final output. Define a pydantic model at the top level of its module.
    :param serialize_output: Return a pydantic model as a dict.
    :param model_settings: pydantic-ai's settings for each request. Templated.
    :param usage_limits: pydantic-ai's limits for the model's run, or a dict of them, which is templated. Replayed
        turns count.
    :param durable: Keep a journal in the task state store. A retry then pays for no turn of the model, no script
        that had ended, and no finished call of a ``replayable`` or ``at_most_once`` tool.
    :param require_approval: The first script that passes the check waits for a person before any agent is called.
        Exactly that script runs, and no other in this task instance. A refusal fails the task with no retry.
    :param approval_timeout: How long to wait for that person before the task fails.

    ``max_calls``, ``max_retries``, ``tool_name``, ``forward_usage``, ``inherit_model``, ``sub_agent_usage_limits``,
    ``inline_agents`` and ``background`` are those of :class:`~airflow_managed_agents.WorkflowToolset`. The other
    arguments are those of :class:`~airflow_managed_agents.AgentWorkflowOperator`.
    """

    template_fields: Sequence[str] = ("prompt", *_MODEL_FIELDS)
    # Lets a downstream task read the output back from its XCom.
    deserialization_allowed_class_fields: ClassVar[tuple[str, ...]] = ("output_type",)

    def __init__(
        self,
        *,
        prompt: str,
        llm_conn_id: str,
        model_id: str | None = None,
        system_prompt: str = "",
        output_type: Any = str,
        serialize_output: bool = False,
        model_settings: ModelSettings | None = None,
        usage_limits: UsageLimits | dict[str, Any] | None = None,
        require_approval: bool = False,
        approval_timeout: timedelta | None = None,
        max_calls: int = MAX_CALLS,
        max_retries: int = Settings.max_retries,
        tool_name: str = Settings.tool_name,
        forward_usage: bool = True,
        inherit_model: bool = False,
        sub_agent_usage_limits: UsageLimits | None = None,
        inline_agents: bool = False,
        background: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(max_calls=max_calls, **kwargs)
        if not isinstance(require_approval, bool):
            raise ValueError(f"require_approval must be True or False, not {require_approval!r}.")
        if approval_timeout is not None and not (require_approval and isinstance(approval_timeout, timedelta)):
            raise ValueError("approval_timeout must be a timedelta, and needs require_approval=True.")
        self.prompt = prompt
        self.llm_conn_id = llm_conn_id
        self.model_id = model_id
        self.system_prompt = system_prompt
        self.output_type = output_type
        self.serialize_output = serialize_output
        self.model_settings = model_settings
        self.usage_limits = usage_limits
        self.require_approval = require_approval
        self.approval_timeout = approval_timeout
        self._settings = picked(Settings, locals())
        refuse_nesting(self._entries())

    def execute(self, context: Context) -> Any:
        return self._with_usage(context, lambda: self._begin(context))

    def _begin(self, context: Context) -> Any:
        # Imported here, so that parsing a Dag file loads neither the engine nor Monty.
        from airflow_managed_agents.authoring.gate import Gate, Proposal
        from airflow_managed_agents.journal.settings import encrypts
        from airflow_managed_agents.observe.privacy import withholding
        from airflow_managed_agents.operators.approval import Approval

        approval = Approval(context) if self.require_approval else None
        if approval and approval.granted:
            return self._run_approved(context, approval)
        with withholding(encrypts()):
            prompt = self._at_outset("prompt", partial(self._prompt, context))
        if approval is None:
            return self._converse(context, prompt, None)
        approval.refuse_another_prompt(masked(prompt))
        if approval.proposal is None:
            if not isinstance(output := self._converse(context, prompt, Gate(None)), Proposal):
                return output
            approval.propose(output)
        return approval.ask("execute_complete", self.approval_timeout)

    def execute_complete(self, context: Context, script: str, event: dict[str, Any]) -> Any:
        """Go on once a person has answered. ``script`` identifies what they were shown."""
        return self._with_usage(context, lambda: self._go_on(context, script, event))

    def _go_on(self, context: Context, script: str, event: dict[str, Any]) -> Any:
        from airflow_managed_agents.operators.approval import Approval

        approval = Approval(context)
        self.log.info("%s approved the script.", approval.take_answer(script, event))
        return self._run_approved(context, approval)

    def _run_approved(self, context: Context, approval: "Approval") -> Any:
        from airflow_managed_agents.authoring.gate import Gate

        # The prompt is the one that the person saw, though its template may give another by now.
        assert approval.proposal is not None
        return self._converse(context, approval.proposal.prompt, Gate(approval.proposal))

    def _prompt(self, context: Context) -> str:
        if not isinstance(self.prompt, str) or not self.prompt.strip():
            given = quoted(f"{self.prompt!r:.100}")
            raise WorkflowError(composed("The prompt must be a string that is not blank, not ", given, "."))
        return self.prompt

    def _agent(self) -> Agent[Any, Any]:
        try:
            hook = PydanticAIHook.get_hook(self.llm_conn_id, hook_params={"model_id": self.model_id})
            agent: Agent[Any, Any] = hook.create_agent(**self._agent_options())
        except (AirflowNotFoundException, ImportError, UserError, ValueError) as error:
            raise WorkflowError(f"The connection {self.llm_conn_id!r} gives no model: {error}") from error
        return agent

    def _agent_options(self) -> dict[str, Any]:
        settings = self.model_settings
        return {"output_type": self.output_type, "instructions": self.system_prompt, "model_settings": settings}

    def _converse(self, context: Context, prompt: str, gate: "Gate | None") -> Any:
        from airflow_managed_agents.authoring.dialogue import Dialogue

        for name in _MODEL_FIELDS:
            setattr(self, name, self._at_outset(name, partial(getattr, self, name)))
        try:
            usage_limits = coerce_usage_limits(self.usage_limits)
        except (TypeError, ValueError) as error:
            raise WorkflowError(str(error)) from error
        dialogue = Dialogue(
            agent=self._agent(),
            prompt=prompt,
            system_prompt=self.system_prompt,
            usage_limits=usage_limits,
            entries=self._entries(),
            options=self._options(),
            settings=self._settings,
        )
        output = self._run_blocking(dialogue.run(self._host(context), gate))
        return output.model_dump() if self.serialize_output and isinstance(output, BaseModel) else output
