"""``managed-agents check``."""

import sys
from pathlib import Path

import click


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--tool", "tools", multiple=True, metavar="NAME", help="An agent that a lone script may call.")
@click.option("--input", "inputs", multiple=True, metavar="NAME", help="An input that a lone script may read.")
@click.option("--connections/--no-connections", default=True, help="Look up each agent's Airflow connection.")
@click.option("--strict", is_flag=True, help="Let warnings fail the check too.")
def check(
    paths: tuple[Path, ...], tools: tuple[str, ...], inputs: tuple[str, ...], connections: bool, strict: bool
) -> None:
    """
    Check scripts, Dag files and folders of Dags, with no agent call.

    A file that imports Airflow is a Dag file: it is imported, and each workflow task is checked with its own
    tools and inputs. In a folder or a zip archive, the Dag files are those that Airflow would find.

    Findings are printed as FILE:LINE: MESSAGE, and any error makes the exit status 1.
    """
    # Airflow takes seconds to import.
    from airflow_managed_agents.cli.checker import Problem, check_file
    from airflow_managed_agents.cli.dag_folder import check_folder, is_archive

    files = 0
    problems: list[Problem] = []

    def report(found: list[Problem]) -> None:
        for problem in found:
            if problem not in problems:  # Several Dag files may share a script.
                problems.append(problem)
                click.echo(problem)

    for path in paths:
        before = files
        if path.is_dir() or is_archive(path):
            results = check_folder(path, connections=connections)
        else:
            results = iter([check_file(path, tools=tools, inputs=inputs, connections=connections)])
        for of_one_file in results:
            files += 1
            report(of_one_file)
        if files == before:
            message = "Airflow would find no Dag file here. To check a lone script, name its file."
            report([Problem(str(path), 1, message, is_error=False)])
    errors = sum(problem.is_error for problem in problems)
    click.echo(f"Files: {files}, errors: {errors}, warnings: {len(problems) - errors}.", err=True)
    sys.exit(1 if errors or (strict and problems) else 0)
