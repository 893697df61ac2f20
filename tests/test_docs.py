"""Every Python sample in the docs runs, every link leads somewhere, and the reference is complete."""

import re
import runpy
from importlib import import_module
from pathlib import Path

import pytest

from airflow_managed_agents import Workflow
from airflow_managed_agents.cli.checker import check_file
from airflow_managed_agents.script.analysis import MODULES
from airflow_managed_agents.testing import FakeAgent, run_task

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
SAMPLES = {
    f"{page.relative_to(ROOT)}:{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE), 1)
}
PUBLIC_MODULES = [
    "",
    ".exceptions",
    ".testing",
    ".toolsets.call",
    ".toolsets.failures",
    ".toolsets.parts",
    ".workflow.errors",
] + [f".toolsets.{vendor}" for vendor in ("a2a", "agentcore", "cortex", "foundry", "vertex")]


class Analyst(FakeAgent):
    holds_conversations = True


@pytest.mark.parametrize("code", SAMPLES.values(), ids=SAMPLES)
def test_sample(code, tmp_path, monkeypatch):
    monkeypatch.setenv("_AIRFLOW_PROCESS_CONTEXT", "no database")
    if code.startswith("# script"):
        agents = [Analyst("ask_analyst"), FakeAgent("open_ticket")]
        assert Workflow(code, toolsets=agents).run_sync({"claims": ["C-1", "C-2"]}) is not None
        return
    (path := tmp_path / "sample.py").write_text(code)
    for name, value in runpy.run_path(str(path)).items():
        if name.startswith("test_") and value.__code__.co_argcount == 0:
            value()
    if re.search(r"with DAG\(|@dag", code):
        problems = check_file(path, tools=(), inputs=(), connections=False)
        assert [str(problem) for problem in problems if problem.is_error] == []


def test_the_first_result_is_what_its_page_shows(tmp_path):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / "getting-started.md").read_text(), re.S | re.M)
    (tmp_path / "tickets.csv").write_text(dict(blocks)["csv"])
    (path := tmp_path / "label_tickets.py").write_text(SAMPLES["docs/getting-started.md:1"] + "    task = label()\n")
    names = runpy.run_path(str(path))

    run_task(names["task"].operator, [names["classifier"]], rows=tmp_path / "tickets.csv", folder=tmp_path)

    written = [(tmp_path / name).read_text() for name in ("results.jsonl", "failures.jsonl")]
    assert written == [text for language, text in blocks if language == "json"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        file, _, anchor = target.partition("#")
        linked = page.parent / file if file else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], target


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_the_reference_has_every_public_name(module):
    reference = (ROOT / "docs" / "reference.md").read_text()
    names = import_module(f"airflow_managed_agents{module}").__all__
    assert [name for name in names if not re.search(rf"`{name}\b", reference)] == []


def test_the_scripts_page_lists_the_sandboxs_modules():
    listed = (ROOT / "docs" / "scripts.md").read_text().partition("The modules are ")[2].partition("\n\n")[0]
    assert re.findall(r"`(\w+)`", listed) == MODULES


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in readme] == []
