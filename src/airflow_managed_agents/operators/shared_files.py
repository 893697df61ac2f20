"""Finds the instances of a table's task that would overwrite each other's files."""

import re
from typing import Any

from airflow.sdk import Context, XComArg

from airflow_managed_agents.operators.instances import OWN, arguments_of_each
from airflow_managed_agents.operators.table_arguments import OUTPUTS
from airflow_managed_agents.tables.place import is_path, text_of

_EXPRESSION = re.compile(r"(?s)\{\{.*?\}\}|\{%.*?%\}")
_BY_INSTANCE = re.compile(
    r"map_index|macros\.(uuid|random)|(?<![\w.'\"])(ti|task_instance|task)\b"
    r"(?!\.(dag_id|task_id|run_id|try_number|max_tries|start_date|owner|params|xcom_pull)\b)"
)


def shared_files(task: Any, context: Context | None = None) -> str | None:
    """
    Say what is wrong, if two instances are given one path that does not depend on the instance.

    :param task: As its Dag holds it.
    :param context: That of an instance which has been rendered.
    """
    each, in_group = arguments_of_each(task, OUTPUTS, context), not task.is_mapped
    shared = []
    for name in OUTPUTS:
        given = [arguments.get(name) for arguments in each]
        distinct = {id(value): value for value in given}
        pulled = {key: v.resolve(context) if context and isinstance(v, XComArg) else v for key, v in distinct.items()}
        # Airflow renders neither an XCom's text nor a group's argument, so a template in one is just a name.
        is_rendered = not (context and _EXPRESSION.search(str(getattr(context["task"], name))))
        paths: list[Any] = [pulled[id(value)] for value in given]
        files = [text_of(p) if is_path(p) else id(p) for p in paths if not _is_own(p, is_rendered, in_group)]
        if len(set(files)) < len(files):
            shared.append(name)
    if not shared:
        return None
    return (
        f"Several instances of this mapped task have the same {' and '.join(shared)}, so each would overwrite the "
        "others' rows. Put {{ ti.map_index }} into a path that the task itself is given, or pair each instance's rows "
        "with a path of its own in expand_kwargs."
    )


def _is_own(path: Any, is_rendered: bool, in_group: bool) -> bool:
    if not is_path(path):
        return path is None or path is OWN or callable(path)
    code = " ".join(_EXPRESSION.findall(text_of(path))) if is_rendered else ""
    return bool(_BY_INSTANCE.search(code)) or (in_group and "xcom_pull" in code)
