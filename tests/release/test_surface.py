"""All that a release made public is still there, with the same value. record.py wrote what is in pinned/."""

import json

import pytest

from tests.release.cases import CASES, RELEASES, Task, pinned_path
from tests.release.commands import show
from tests.release.pins import at_least, broken
from tests.release.surface import SECTIONS

#: 0.1.0's forecast counts a helper's answer as "not replayable", though a retry replays it. That may be mended.
WRONG_SUMMARY = [("0.1.0", "dialogue"), ("0.1.0", "approval-granted")]


def pinned(release, name):
    return json.loads(pinned_path(release, name).read_text())


@pytest.mark.parametrize(
    ("release", "section"), [(release, section) for release in RELEASES for section in pinned(release, "surface")]
)
def test_the_public_surface(release, section, monkeypatch):
    expected = pinned(release, "surface")[section]
    if (release, section) == ("0.1.0", "commands"):
        expected["show"]["required"].remove("--task")  # Without it, show now lists a Dag run.
    assert broken(expected, SECTIONS[section](monkeypatch)) == []


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("release", RELEASES)
def test_what_show_prints_as_json(release, case, monkeypatch):
    expected = pinned(release, f"show-{case}")
    if (release, case) in WRONG_SUMMARY:
        del expected["next_try"]["summary"]
    assert broken(expected, show(Task.load(monkeypatch, release, case))) == []


@pytest.mark.parametrize(
    ("before", "now", "problems"),
    [
        ({"a": [{"b": 1}]}, {"a": [{"b": 1, "new": 2}], "new": 3}, []),
        (at_least([{"a": 1}]), at_least(["new", {"a": 1, "new": 2}]), []),
        ({"a": {"b": None}}, {"a": {}}, ["/a/b is gone"]),
        ({"a": [1]}, {"a": [True]}, ["/a/0 was 1, and is True"]),
        ({"required": []}, {"required": ["new"]}, ["/required was [], and is ['new']"]),
        ({"a": at_least("xy")}, {"a": at_least("xz")}, ["/a has lost 'y'"]),
    ],
)
def test_only_additions_pass(before, now, problems):
    assert broken(before, now) == problems
