"""The ``managed-agents`` command."""

from importlib import import_module

import click

__all__ = ["main"]

# Each is the command of that name in the module of that name. Most import Airflow, which takes seconds.
_COMMANDS = {
    "demo": "Run a workflow that survives losing its worker, with no cloud account.",
    "check": "Find mistakes in scripts and Dags, with no agent call.",
    "show": "Show a task instance's calls, and what the next try will do.",
    "settle": "Say what became of an unknown outcome, or give up on a failed call.",
    "cancel": "Cancel the remote runs that a task instance has left going.",
    "reset": "Forget a task instance's journal.",
    "ledger": "Show a ledger's key, allow it again, erase its answer, or mark keys as done.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))


@click.group(cls=_LazyGroup, name="managed-agents", context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="airflow-provider-managed-agents")
def main() -> None:
    """Try, check, inspect and repair workflows over managed agents."""
