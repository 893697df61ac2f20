"""Runs the table tasks of a Dag in this process, through Airflow's own mapping and rendering."""

import json
from pathlib import Path
from types import SimpleNamespace

from airflow.sdk import BaseOperator


class Runner:
    def __init__(self, dag):
        self.dag, self.values = dag, {}

    def xcom(self, value):
        """The output of a task outside any group that returned this."""
        self.values[task_id := f"up{len(self.values)}"] = value
        return BaseOperator(task_id=task_id, task_group=self.dag.task_group).output

    def render(self, task, index=-1):
        """Return the instance's context."""
        task = getattr(task, "operator", task).prepare_for_execution()
        ti = SimpleNamespace(map_index=index, task_id=task.task_id, xcom_pull=self._pull, _upstream_map_indexes={})
        context = {"ti": ti, "task": task, "ds": "2030-03-04", "dag": self.dag, "dag_run": SimpleNamespace(conf={})}
        task.render_template_fields(context)
        return context

    def run(self, task, index=-1):
        context = self.render(task, index)
        return context["task"].execute(context)

    def _pull(self, task_ids, **options):
        return self.values[task_ids]


def lines(path):
    return [json.loads(line) for line in Path(str(path).removeprefix("file://")).read_text().splitlines()]
