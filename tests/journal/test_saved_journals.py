"""The saved journals hold all that format 2 can, and every later release must resume them. Never write one anew."""

import json
from typing import get_args

import pytest

from airflow_managed_agents.journal import format, streams
from airflow_managed_agents.journal.codec import EVENTS
from airflow_managed_agents.replay.events import Settlement
from tests.journal.stories import FIXTURES, SECRET, STORIES, Encrypted, Merged


@pytest.fixture
def tell(monkeypatch, tmp_path, secret):
    secret(SECRET)
    return lambda story: story(monkeypatch, tmp_path)


@pytest.mark.parametrize("kind", STORIES)
def test_it_resumes_with_no_call_sent(tell, kind):
    result = (story := tell(kind)).load()
    assert story.resume() == result
    assert [call for tool in story.tools for call in tool.calls] == []


def test_a_merged_copy_is_read_in_place_of_the_small_writes(tell):
    result = (story := tell(Merged)).load()
    (copy,) = story.stored().tries[1].copies
    for index in range(copy.upto):
        del story.store[streams.part_key("try-1", index)]
    assert (story.resume(), story.tools[0].calls) == (result, [])


def test_every_form_of_a_write_is_saved():
    stores = [json.loads(story.path().read_text())["store"] for story in (Merged, Encrypted)]
    forms = {
        tuple(sorted(part.keys() & {"data", "object", "kept", "encrypted"})) for s in stores for part in s.values()
    }
    assert forms >= {("data",), ("object",), ("data", "encrypted"), ("encrypted", "kept", "object")}


def test_every_kind_and_field_of_the_codec_is_in_a_saved_journal(tmp_path):
    journals = []
    for path in set(FIXTURES.glob("*.json")) - {story.path() for story in STORIES}:
        store = json.loads(path.read_text())["store"]
        journals.append(streams.read(store.get, streams.last_try(store)))
    for kind in STORIES:
        with pytest.MonkeyPatch.context() as patch:
            (story := kind(patch, tmp_path)).load()
            journals.append(story.stored())
    events = [e for each in journals for stream in (*each.tries.values(), each.settlements) for e in stream.content]
    rows = [format.row_of(event, durable=True) for event in events if event.kind in EVENTS]
    saved = {f"{row['kind']}.{name}" for row in rows for name in row}
    lacking = sorted({f"{kind}.{name}" for kind, codec in EVENTS.items() for name in codec.names} - saved)
    assert not lacking, f"Add a story to tests/journal/stories.py that stores {', '.join(lacking)}."
    assert {event.action for event in events if event.kind == "settled"} == set(get_args(Settlement))
