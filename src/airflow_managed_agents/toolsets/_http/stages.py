"""How far a call had got when it failed. A call may take several requests, whose errors look alike."""

from dataclasses import dataclass, replace

from airflow_managed_agents.toolsets.failures import Failure, Reached


@dataclass(frozen=True)
class Stage:
    """
    Marks the errors that leave its ``with`` block. Of nested stages, the outermost counts.

    :param note: Added to the error, for whoever reads the log.
    :param reached: Whether the agent has the prompt at this stage, whatever the error itself suggests.
    """

    note: str
    reached: Reached

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and vars(error).get("_stage") != self:
            vars(error)["_stage"] = self
            error.add_note(self.note)


def at_its_stage(failure: Failure, error: BaseException) -> Failure:
    """Correct what an error means by the stage that it came from. Only a prompt that was sent can be at fault."""
    if (stage := vars(error).get("_stage")) is None:
        return failure
    if stage.reached is Reached.NO:
        failure = replace(failure, agent_failed=False, malformed=False)
    return replace(failure, reached=stage.reached)
