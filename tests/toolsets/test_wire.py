import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_managed_agents.exceptions import TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets._http.wire import server_events, silence_limit, watched
from airflow_managed_agents.toolsets.answers import MAX_ANSWER_BYTES
from airflow_managed_agents.toolsets.call import AgentCall


def pieces(data, size):
    return (data[start : start + size] for start in range(0, len(data), size))


@pytest.mark.parametrize("size", [1, 2, 3, 1000])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_events_survive_any_line_ending_and_chunking(newline, size):
    stream = "\ufeffevent: a\ndata: Zoë 😀\u2028\n\n: ping\n\n\nid: 7\ndata:  two\n: ping\ndata:lines\n\n"
    events = server_events(pieces(stream.replace("\n", newline).encode(), size))
    assert list(events) == [("a", "Zoë 😀\u2028"), ("message", " two\nlines")]


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), min_size=1)),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 20),
)
def test_any_text_comes_back_as_sent(texts, newline, size):
    stream = "".join(f"data: {text}{newline * 2}" for text in texts).encode()
    assert [data for _, data in server_events(pieces(stream, size))] == texts


def test_event_of_32_mb_in_small_chunks():
    text = "é" * (MAX_ANSWER_BYTES // 2)
    ((_, data),) = server_events(pieces(f"data: {text}\n\n".encode(), 1024))
    assert data == text


def test_stream_cut_inside_a_line_fails_without_yielding_the_fragment():
    events = server_events([b"data: 1\n\ndata: 4", b""])
    assert next(events) == ("message", "1")
    with pytest.raises(TransientAgentError, match="middle of an event"):
        next(events)


def test_event_is_delivered_before_the_next_chunk_is_asked_for():
    chunks = iter([b"data: 1\r\n\r\n", b"data: 2\r\n\r\n"])
    assert next(server_events(chunks)) == ("message", "1")
    assert list(chunks) == [b"data: 2\r\n\r\n"]


def test_watched_stops_just_past_the_limit():
    assert list(watched([b"ab", b"cd"], AgentCall(), limit=4)) == [b"ab", b"cd"]
    with pytest.raises(TerminalAgentError, match="32 MB"):
        list(watched([b"ab", b"cde"], AgentCall(), limit=4))


def test_watched_stops_an_abandoned_call():
    call = AgentCall()
    chunks = watched([b"a", b"b"], call)
    next(chunks)
    call.abandoned = True
    with pytest.raises(TransientAgentError, match="abandoned"):
        next(chunks)


def test_socket_waits_longer_than_the_call():
    assert silence_limit(10) > 10
    assert silence_limit(None) is None
