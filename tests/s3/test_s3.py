"""All that can be on S3. s3fs needs an older botocore than this process has, so its cases run in another."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_managed_agents import AgentWorkflowOperator
from airflow_managed_agents.testing import FakeAgent, run_task

PACKAGES = Path(sys.prefix) / "s3"


@pytest.mark.slow
def test_the_cases_pass_with_s3fs_and_its_botocore():
    assert (PACKAGES / "s3fs").is_dir(), "s3fs and moto are not installed. Run: make .venv/s3/ready"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(Path(__file__).with_name("cases.py"))],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(PACKAGES)])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_without_s3fs_the_task_fails_for_good_before_any_call(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.setenv("AIRFLOW__MANAGED_AGENTS__JOURNAL_PATH", "s3://aws@journals/prefix")
    ask = FakeAgent("ask", replayable=True)
    operator = AgentWorkflowOperator(task_id="review", script="await ask('a')", toolsets=[ask], durable=True, retries=2)
    with pytest.raises(AirflowFailException, match=r"pip install 'apache-airflow-providers-amazon\[s3fs\]'"):
        run_task(operator)
    assert ask.calls == []
