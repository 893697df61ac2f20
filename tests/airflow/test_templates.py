"""What Airflow renders and what it must not, in plain and mapped tasks, and what it serializes."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.airflow.scene import log

DAGS = Path(__file__).parents[1] / "dags"

HASHES = """
import runpy, sys
from airflow.models.serialized_dag import SerializedDagModel
from airflow.sdk.definitions._internal.contextmanager import DagContext
from airflow.serialization.serialized_objects import DagSerialization

DagContext.current_autoregister_module_name = "__main__"
for path in sys.argv[1:]:
    runpy.run_path(path)
for dag in sorted((dag for dag, _ in DagContext.autoregistered_dags), key=lambda dag: dag.dag_id):
    data = DagSerialization.to_dict(dag)
    print("dag", dag.dag_id, SerializedDagModel.hash(data), " at 0x" in str(data))
"""


def test_agents_are_rendered_for_each_map_index_and_xcoms_never(scene):
    _, plain = scene.agentcore()
    ledgers = [scene.agentcore(f"ask{index}")[1] for index in (0, 1)]
    run = scene.start("operator_templates").run
    one, texts = "{{ 6 * 7 }} {% if", ["{{ ds }}", "{{ 6 * 7 }}"]

    run.task("work").wait("success")
    prompts = [one, *(f"'{text}'" for text in texts), "operator_templates", "{{ in the script }}"]
    assert list(plain.paid.elements()) == prompts
    assert run.task("work").xcom() == plain.latest(prompts)

    for index, (text, ledger) in enumerate(zip(texts, ledgers, strict=True)):
        expanded, decorated = run.task("expanded", index), run.task("decorated", index)
        for task in (expanded, decorated):
            task.wait("success")
            assert f"runtime/agent{index}-" in log(task)
        assert sorted(ledger.paid.elements()) == sorted([text, f"'{text}'{one}", "decorated"])
        assert [expanded.xcom(), *decorated.xcom()] == ledger.latest([text, f"'{text}'{one}", "decorated"])

    for name, index, value in [("rows", 0, texts[1]), ("decorated_rows", 1, [texts[1], "operator_templates"])]:
        run.task(name, index).wait("success")
        assert run.task(name, index).xcom() == value


@pytest.mark.slow
def test_a_dag_has_the_same_hash_at_every_parse():
    command = [sys.executable, "-c", HASHES, *(DAGS / f"{name}_cases.py" for name in ("operator", "durable", "value"))]
    parses = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    first, second = ([line for line in p.communicate()[0].splitlines() if line.startswith("dag ")] for p in parses)
    assert {"operator_templates", "durable_mapped"} <= {line.split()[1] for line in first}
    assert first == second
    assert [line for line in first if line.endswith("True")] == []
