"""``managed-agents ledger``."""

import functools
import getpass
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from airflow_managed_agents.cli.key_file import read_keys
from airflow_managed_agents.cli.rest import holder
from airflow_managed_agents.cli.served import journal_of
from airflow_managed_agents.cli.task_options import api_at, server_options
from airflow_managed_agents.inspection.settle import Refused, check_is_an_answer, parse_json
from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.sharing import by_hand
from airflow_managed_agents.sharing.claims import Entry
from airflow_managed_agents.sharing.ledger import key_name
from airflow_managed_agents.stores import look_for_connections_everywhere
from airflow_managed_agents.tables.errors import TableUnavailable
from airflow_managed_agents.text import counted, moment, one_line

_Command = Callable[..., None]
_AT_ONCE = 16
_BY_HAND = {
    "answer": "settled with an answer",
    "resend": "settled, with one more send allowed",
    "fail": "given up, which freed the key",
    "allow": "allowed again",
    "done": "marked as done",
}


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (*by_hand.FAILURES, Refused, TableUnavailable) as error:
            raise click.ClickException(one_line(str(error), len(str(error)))) from None


@click.group(cls=_Group)
def ledger() -> None:
    """
    Look at a ledger's keys, and change them. PATH is that of the Ledger, as rendered.

    These commands go to the ledger itself. Run them where its connection and the workers' encryption_keys are set.
    """
    look_for_connections_everywhere()


def _answer_options(command: _Command) -> _Command:
    @click.option("--answer", metavar="TEXT", help="What a call with such a key gets. It must fit any output_type.")
    @click.option("--answer-json", metavar="JSON", help="The same, for a tool that is not a managed agent.")
    @functools.wraps(command)
    def with_answer(answer: str | None, answer_json: str | None, **rest: Any) -> None:
        if answer is not None and answer_json is not None:
            raise click.UsageError("Give only one of --answer and --answer-json.")
        answers = [answer] * (answer is not None) if answer_json is None else [parse_json(answer_json)]
        for each in answers:
            check_is_an_answer(each)
        command(answers=answers, **rest)

    return with_answer


@ledger.command()
@click.argument("path")
@click.argument("key")
def show(path: str, key: str) -> None:
    """Print what the ledger knows of a key."""
    log = by_hand.existing(path).read(key_name(key))
    if (state := log.state) is None:
        lines = [f"The key {key!r} is free: the next call that has it is sent."]
    elif state.kind == "claim":
        lines = [f"The key {key!r} is claimed by {by_hand.payer_in_words(state.by)}, and has no answer."]
    elif state.said is None:
        lines = [f"The key {key!r} is done, and its answer is erased."]
    else:
        answer = json.dumps(state.said.answer, ensure_ascii=False)
        lines = [f"The key {key!r} is done. Its answer{', without its secret,' * state.said.masked} is {answer}"]
    for line in (*lines, *map(_in_words, log.entries)):
        click.echo(one_line(line, len(line)))


def _in_words(entry: Entry) -> str:
    if entry.person:
        what = f"{_BY_HAND.get(entry.why or '', entry.kind)} by {entry.person}"
    elif entry.kind == "free":
        what = "freed, since the call did not arrive"
    else:
        what = f"{'claimed by' if entry.kind == 'claim' else 'answered for'} {by_hand.payer_in_words(entry.by)}"
    request = f" (request {entry.said.request_id})" if entry.said and entry.said.request_id else ""
    return f"{moment(entry.at)}: {what}{request}"


@ledger.command()
@click.argument("path")
@click.argument("key")
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
@server_options
def allow(path: str, key: str, yes: bool, url: str | None, token: str | None) -> None:
    """
    Let a key be sent once more, so that its side effect can happen again.

    If a task has claimed the key and has no answer, Airflow is asked whether that task is at rest.
    """

    def holders(task: TaskInstanceKey) -> by_hand.Holder:
        with closing(api_at(url, token)) as api:
            return holder(api, journal_of, task)

    log = (store := by_hand.existing(path)).read(key_name(key))
    if log.state and not yes:
        has = "has happened" if log.state.kind == "answer" else "may have happened"
        click.confirm(f"The action for the key {key!r} {has}. Let it be sent again?", abort=True)
    by_hand.allow(store, log, holders, by=getpass.getuser(), at=time.time())
    click.echo(f"The key {key!r} is free. A task whose journal has its answer still replays that, until it is reset.")


@ledger.command()
@click.argument("path")
@click.argument("key")
@_answer_options
def erase(path: str, key: str, answers: list[Any]) -> None:
    """
    Erase a key's answers. The key stays done, so it is not sent again.

    Later calls get the answer that you give in its place. With none, they stop until a person settles them.
    """
    log = (store := by_hand.existing(path)).read(key_name(key))
    if not any(entry.kind == "answer" for entry in log.entries):
        raise Refused(f"The key {key!r} has never had an answer. Check its spelling with `ledger show`.")
    click.echo(f"Erased {counted(store.erase(log), 'answer')}. Journals and result files keep their own copies.")
    if log.state and log.state.kind == "answer":
        for answer in answers:
            by_hand.mark_done(store, log, answer, by=getpass.getuser(), at=time.time())
        click.echo(f"The key stays done. A call that has it {'gets your answer' if answers else 'needs settling'}.")


@ledger.command()
@click.argument("path")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path))
@click.option("--column", metavar="NAME", help="For a CSV, JSON Lines or Parquet file: the field with the keys.")
@click.option("--encoding", default="utf-8", show_default=True, help="That of a text file.")
@_answer_options
def done(path: str, file: Path, column: str | None, encoding: str, answers: list[Any]) -> None:
    """
    Mark the keys in a file as done already, so that none is ever sent. This begins a ledger if there is none.

    FILE has a key on each line, or is a table. A key that has an answer or a claim stays as it is.
    """
    if not answers:
        raise click.UsageError('Say what a call with such a key gets, such as --answer "Done before the ledger".')
    keys, user = read_keys(file, column, encoding), getpass.getuser()
    if (store := by_hand.store_at(path)).open():
        click.echo(f"There was no ledger at {store.uri}, so a new one begins.")

    def mark(key: str) -> bool:
        return by_hand.mark_done(store, store.read(key_name(key)), answers[0], by=user, at=time.time())

    marked = 0
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for first in range(0, len(keys), 1000):
            marked += sum(pool.map(mark, keys[first : first + 1000]))
    some = ", ".join(one_line(repr(key), 80) for key in keys[:3]) + ", ..." * (len(keys) > 3)
    click.echo(f"Read {counted(len(keys), 'key')}: {some}")
    click.echo(f"Marked as done: {marked:,}. In the ledger already, and left as they were: {len(keys) - marked:,}.")
