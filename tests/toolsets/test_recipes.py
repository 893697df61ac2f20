"""What is stored so that a toolset can be built outside its Dag."""

import pytest
from airflow.sdk.log import mask_secret

from airflow_managed_agents.testing import FakeAgent
from airflow_managed_agents.toolsets.a2a import A2AAgentToolset
from airflow_managed_agents.toolsets.cortex import CortexAgentToolset
from airflow_managed_agents.toolsets.foundry import FoundryAgentToolset
from airflow_managed_agents.toolsets.remote import rebuilt, recipe_of

NAMED = {"tool_name": "ask", "description": "Knows the merger."}
CORTEX = {"database": "D", "schema": "S", "agent_name": "A", **NAMED}
A2A = "airflow_managed_agents.toolsets.a2a.A2AAgentToolset"


def a2a(kind=A2AAgentToolset, **options):
    return kind(**{"http_conn_id": "agent", **NAMED, **options})


def foundry(**options):
    return FoundryAgentToolset(agent_name="a", **NAMED, **options)


class Preset(A2AAgentToolset):
    default_timeout = 5

    def __init__(self, team):
        super().__init__(http_conn_id=f"{team}_agent", **NAMED)


class OwnPoll(A2AAgentToolset):
    async def poll(self, run_id):
        return "running"


class Regional(OwnPoll):
    def __init__(self, region="us", **options):
        super().__init__(**options)
        self.region = region


class Prefixing(A2AAgentToolset):
    def __init__(self, *, http_conn_id, **options):
        super().__init__(http_conn_id=f"team_{http_conn_id}", **options)

    def polling_arguments(self):
        return super().polling_arguments()


class Given(FakeAgent):
    def __init__(self, given=None):
        super().__init__("ask")
        self.given = given

    def polling_arguments(self):
        return {"given": self.given() if callable(self.given) else self.given}


@pytest.mark.parametrize(
    ("toolset", "package", "kept_for"),
    [
        (CortexAgentToolset(**CORTEX, role="R", output_type=int), "cortex", 300),
        (foundry(azure_ai_agents_conn_id=None, endpoint="https://x.test/p", user_identity="u"), "foundry", None),
        (a2a(endpoint="a?qualifier=prod", auth_conn_id="aws", build_payload=print, read_answer=print), "a2a", 900),
    ],
)
def test_a_recipe_names_the_public_class_and_the_same_agent(toolset, package, kept_for):
    recipe = recipe_of(toolset)
    assert recipe["class"] == f"airflow_managed_agents.toolsets.{package}.{type(toolset).__name__}"
    assert recipe.get("kept_for") == kept_for
    assert rebuilt(recipe).agent_ref == toolset.agent_ref
    assert "merger" not in str(recipe)


@pytest.mark.parametrize(
    "toolset",
    [
        CortexAgentToolset(**CORTEX, background=False),
        foundry(protocol="invocations"),
        foundry(user_isolation_key="k"),
        foundry(endpoint="https://me:pw@x.test/p"),
        a2a(endpoint="a?code=k"),
        a2a(endpoint="a?qualifier=prod&k=1"),
        a2a(card_path="card?sig=k"),
        *map(Given, [{1: "a"}, ("a",), float("nan"), {"a"}, lambda: 1 / 0]),
        a2a(Regional, region="eu"),
        a2a(Prefixing),
        a2a(type("Local", (OwnPoll,), {})),
        FakeAgent("ask"),
    ],
)
def test_there_is_none_for_what_cannot_be_stored_or_would_be_built_wrongly(toolset):
    assert recipe_of(toolset) is None


def test_there_is_none_with_a_secret():
    assert recipe_of(Given("recipe-secret-1"))
    mask_secret("recipe-secret-1")
    assert recipe_of(Given("recipe-secret-1")) is None


def test_a_subclass_is_named_only_if_it_may_poll_in_its_own_way():
    preset = recipe_of(Preset("claims"))
    assert (preset["class"], preset["arguments"]["http_conn_id"]) == (A2A, "claims_agent")
    assert type(rebuilt(recipe_of(a2a(OwnPoll)))) is OwnPoll
