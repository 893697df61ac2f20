"""A model's scripts use a cache and a ledger as any other does."""

from datetime import timedelta

from airflow_managed_agents import Cache, Ledger
from tests.engine.cast import agent, desk
from tests.support.instance import Instance


def test_another_runs_model_gets_both_answers_and_is_told_of_a_missing_key(monkeypatch, tmp_path):
    tools = [agent(cache=Cache(tmp_path / "cache", ttl=timedelta(days=1))), desk(ledger=Ledger(tmp_path / "ledger"))]
    for run_id in "first", "second":
        task = Instance(monkeypatch)
        task.ti.run_id = run_id
        model = task.define("await ticket('x')", f"[await ask('a'), await ticket({run_id!r}, key='k')]", toolsets=tools)
        task.run()
        refusal, result = map(str, model.told)
        assert "with a ledger, each call needs key=" in refusal
        assert "a#1" in result
        assert "first#1" in result
    assert [tool.prompts for tool in tools] == [["a"], ["first"]]
