"""``managed-agents check`` on a folder, and on a zipped Dag."""

import subprocess
import sys
import zipfile
from contextlib import chdir
from pathlib import Path

import pytest
from click.testing import CliRunner

from airflow_managed_agents.cli import main

# One worker runs them all, so that they share the server that forks for each file.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("check-folder")]


def dag(script, first="", argument="script"):
    return (
        f"{first}\nfrom airflow.sdk import DAG\nfrom airflow_managed_agents import AgentWorkflowOperator\n"
        f"with DAG('d'):\n    AgentWorkflowOperator(task_id='t', toolsets=[], {argument}={script})\n"
    )


def write(root, files):
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
            continue
        with zipfile.ZipFile(path, "w") as archive:
            for member, text in content.items():
                archive.writestr(member, text)


def check(root, *arguments, **settings):
    with chdir(root):
        done = CliRunner().invoke(main, ["check", "--no-connections", *arguments], env=settings, catch_exceptions=False)
    return done.exit_code, done.stdout.splitlines(), done.stderr.splitlines()[-1]


def check_in_a_new_process(root, *arguments):
    command = [Path(sys.executable).with_name("managed-agents"), "check", "--no-connections", *arguments]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout.splitlines(), done.stderr.splitlines()[-1]


def assert_findings(lines, expected):
    assert len(lines) == len(expected), lines
    assert [line[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected


def test_dag_files_are_found_as_airflow_finds_them(tmp_path):
    files = {
        ".airflowignore": "old/\n*_draft.py\n",
        "a_draft.py": dag("'ignored'"),
        "good.py": dag("'1'"),
        "old/a.py": dag("'ignored'"),
        "scripts/review.py": "await ask(claim)",
        "shared.py": "SCRIPT = 'from_the_root'",
        "team/.airflowignore": "mine.py",
        "team/mine.py": dag("'ignored'"),
        "team/nested.py": dag("SCRIPT", "from shared import SCRIPT"),
        "notes.txt": "An Airflow Dag.",
    }
    write(tmp_path / "dags", files)
    status, lines, total = check_in_a_new_process(tmp_path, "dags")
    assert_findings(lines, ["dags/team/nested.py:5: Task t: line 1 of its script: NameError: name 'from_the_root'"])
    assert (status, total) == (1, "Files: 2, errors: 1, warnings: 0.")


def test_zipped_dags_keep_their_own_modules(tmp_path):
    def archive(name):
        return {"main.py": dag("SCRIPT", "from own import SCRIPT"), "own.py": f"SCRIPT = {name!r}"}

    more = {"broken.py": "# An Airflow Dag.\n1 / 0", "deeper/unread.py": dag("'ignored'")}
    write(tmp_path, {"dags/a.zip": {**more, **archive("first")}, "b.zip": archive("second")})
    status, lines, total = check(tmp_path, "dags", "b.zip")
    expected = [
        "dags/a.zip/broken.py:2: ZeroDivisionError",
        "dags/a.zip/main.py:5: Task t: line 1 of its script: NameError: name 'first'",
        "b.zip/main.py:5: Task t: line 1 of its script: NameError: name 'second'",
    ]
    assert_findings(lines, expected)
    assert (status, total) == (1, "Files: 3, errors: 3, warnings: 0.")


def test_a_zipped_dags_script_file_and_function_are_read_from_the_archive(tmp_path):
    function = (
        "from airflow.sdk import DAG, task\n@task.agent_workflow(toolsets=[])\nasync def t(*, aks): ...\n"
        "with DAG('e'): t()\n"
    )
    members = {"a.py": dag("'in/s.py'", argument="script_file"), "in/s.py": "1\nmissing", "b.py": function}
    write(tmp_path, {"d.zip": members})
    assert_findings(check(tmp_path, "d.zip")[1], ["d.zip/in/s.py:2: NameError", "d.zip/b.py:2: The parameter 'aks'"])


def test_a_broken_file_hides_no_other(tmp_path):
    files = {
        "a.py": dag("'1'", "def"),
        "b.py": dag("'1'", "import absent"),
        "c.py": dag("'1'", "import sys; sys.exit(0)"),
        "d.py": dag("'1'", "import os; os._exit(0)"),
        "e.py": dag("'1'", "import threading; threading.Thread(target=threading.Event().wait).start()"),
        "f.py": dag("'1'", "import airflow.sdk") + "airflow.sdk.DAG = None",
        "g.zip": {"main.py": dag("'damaged'")},
        "h.py": dag("'missing'", "import os; os.chdir('dags')"),
    }
    write(tmp_path / "dags", files)
    (archive := tmp_path / "dags/g.zip").write_bytes(archive.read_bytes().replace(b"damaged", b"DAMAGED"))
    status, lines, total = check(tmp_path, "dags")
    expected = [
        "dags/a.py:1: SyntaxError",
        "dags/b.py:1: ModuleNotFoundError",
        "dags/c.py:1: SystemExit",
        "dags/d.py:1: The process that imported it ended with status 0",
        "dags/g.zip:1: BadZipFile",
        "dags/h.py:5: NameError: name 'missing'",
    ]
    assert_findings(sorted(lines), expected)
    assert (status, total) == (1, "Files: 8, errors: 6, warnings: 0.")


def test_an_import_that_never_ends_is_stopped(tmp_path):
    write(tmp_path, {"dags/a.py": dag("'1'", "import threading; threading.Event().wait()")})
    status, lines, _ = check(tmp_path, "dags", AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT="0.5")
    assert_findings(lines, ["dags/a.py:1: Its import took more than the 0.5 s of [core] dagbag_import_timeout"])
    assert status == 1


def test_a_folder_with_no_dag_is_not_passed_in_silence(tmp_path):
    write(tmp_path, {"scripts/review.py": "await ask(claim)"})
    status, lines, total = check(tmp_path, "scripts", "--strict")
    assert_findings(lines, ["scripts:1: warning: Airflow would find no Dag file here"])
    assert (status, total) == (1, "Files: 0, errors: 0, warnings: 1.")
