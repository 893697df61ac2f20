"""Each guarantee names the tests that show it, and they exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs" / "guarantees.md").read_text()


def test_every_test_named_on_the_page_exists():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert set(re.findall(r"`(test_\w+)`", PAGE)) - set(re.findall(r"def (test_\w+)\(", sources)) == set()


def test_every_guarantee_has_a_limit_and_a_test():
    guarantees = re.split(r"^\d+\. ", PAGE.partition("\n## ")[0], flags=re.MULTILINE)[1:]
    assert guarantees
    assert [text for text in guarantees if "- Limit: " not in text or "`test_" not in text] == []
