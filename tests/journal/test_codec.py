"""A change to a class cannot change what is stored."""

from dataclasses import dataclass

import pytest

from airflow_managed_agents.journal.codec import EVENTS, Codec
from airflow_managed_agents.replay import events as ev


@dataclass
class Renamed:
    identity: str
    count: int = 5


def test_a_renamed_field_and_a_changed_default_keep_their_stored_form():
    codec = Codec(Renamed, "call", count=0, renamed={"call": "identity"})
    assert codec.encode(Renamed("c", 0)) == {"call": "c"}
    assert codec.encode(Renamed("c")) == {"call": "c", "count": 5}
    assert codec.decode({"call": "c"}) == Renamed("c", 0)


def test_a_field_that_its_codec_lacks_fails_at_import():
    with pytest.raises(TypeError, match="disagree about call, identity"):
        Codec(Renamed, "call", count=0)


def test_every_kind_that_is_recorded_has_a_codec():
    kinds = {kind.kind for kind in vars(ev).values() if isinstance(kind, type) and "kind" in vars(kind)}
    assert kinds - EVENTS.keys() == {"call_queued", "printed", "damaged"}
