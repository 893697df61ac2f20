"""``managed-agents check``."""

import sys
from pathlib import Path

import click


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--tool", "tools", multiple=True, metavar="NAME", help="An agent that a lone script may call.")
@click.option("--input", "inputs", multiple=True, metavar="NAME", help="An input that a lone script may read.")
@click.option("--connections/--no-connections", default=True, help="Look up each agent's Airflow connection.")
@click.option("--strict", is_flag=True, help="Let warnings fail the check too.")
def check(
    files: tuple[Path, ...], tools: tuple[str, ...], inputs: tuple[str, ...], connections: bool, strict: bool
) -> None:
    """
    Check scripts and Dag files, with no agent call.

    A file that imports Airflow is a Dag file: it is imported, and each workflow task is checked with its own
    tools and inputs. Findings are printed as FILE:LINE: MESSAGE, and any error makes the exit status 1.
    """
    from airflow_managed_agents.cli.checker import check_file  # Airflow takes seconds to import.

    problems = [
        problem for file in files for problem in check_file(file, tools=tools, inputs=inputs, connections=connections)
    ]
    for problem in problems:
        click.echo(problem)
    errors = sum(problem.is_error for problem in problems)
    click.echo(f"Files: {len(files)}, errors: {errors}, warnings: {len(problems) - errors}.", err=True)
    sys.exit(1 if errors or (strict and problems) else 0)
