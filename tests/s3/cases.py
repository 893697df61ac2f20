"""Whole tries through Airflow's ``aws`` connection and s3fs, against moto's S3 server. ``test_s3.py`` runs these."""

import asyncio
import json
import os
import socket
import uuid
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from urllib.parse import parse_qs

import boto3
import botocore
import pytest
import requests
import s3fs
from moto.server import ThreadedMotoServer

from airflow_managed_agents import Cache, Ledger
from airflow_managed_agents.exceptions import TransientAgentError, WorkflowError
from airflow_managed_agents.journal import settings
from airflow_managed_agents.sharing.folders import folder_at
from airflow_managed_agents.sharing.ledger import LedgerUnavailable
from airflow_managed_agents.tables.errors import TableUnavailable
from airflow_managed_agents.tables.outputs import Outputs
from airflow_managed_agents.tables.source import Source
from airflow_managed_agents.testing import Fail, FakeAgent
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.workflow.errors import JournalUnavailable
from tests.engine.cast import agent, desk, fails
from tests.journal.test_shelf import CHAIN, finishes_unpaid, text_for
from tests.s3.test_s3 import PACKAGES
from tests.sharing.race import assert_one_send_each
from tests.support.agentcore import served, toolset
from tests.support.tries import KEY, Task


class S3:
    def __init__(self):
        self.port = 0
        self.start()
        self.url = f"http://127.0.0.1:{self.port}"
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy-secret"}
        self.client = boto3.client("s3", endpoint_url=self.url, region_name="us-east-1", **keys)
        self.bucket = None

    def start(self):
        self.server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self.server.start()
        self.port = self.server.get_host_and_port()[1]

    def names(self):
        return {item["Key"] for item in self.client.list_objects_v2(Bucket=self.bucket).get("Contents", [])}

    @contextmanager
    def down(self):
        self.server.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def without_the_bucket(self):
        saved = {key: self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read() for key in self.names()}
        for key in saved:
            self.client.delete_object(Bucket=self.bucket, Key=key)
        self.client.delete_bucket(Bucket=self.bucket)
        yield
        self.client.create_bucket(Bucket=self.bucket)
        for key, data in saved.items():
            self.client.put_object(Bucket=self.bucket, Key=key, Body=data)

    @contextmanager
    def refusing(self):
        """moto checks credentials after this many requests, and it knows none."""
        requests.post(f"{self.url}/moto-api/reset-auth", data=b"0").raise_for_status()
        try:
            yield
        finally:
            requests.post(f"{self.url}/moto-api/reset-auth", data=b"inf").raise_for_status()

    @contextmanager
    def without_conditions(self):
        """As a store that only resembles S3."""
        server, app = self.server._server, self.server._server.app
        server.app = lambda environ, respond: app(
            {k: v for k, v in environ.items() if k != "HTTP_IF_NONE_MATCH"}, respond
        )
        try:
            yield
        finally:
            server.app = app

    @contextmanager
    def failing_to_list(self, prefix, status, code):
        def failing(environ, respond):
            if parse_qs(environ["QUERY_STRING"]).get("prefix") != [prefix]:
                return app(environ, respond)
            respond(f"{status} {code}", [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code><Message>not listed</Message></Error>".encode()]

        server, app = self.server._server, self.server._server.app
        server.app = failing
        try:
            yield
        finally:
            server.app = app


@pytest.fixture(scope="module")
def running():
    yield (s3 := S3())
    s3.server.stop()


@pytest.fixture
def s3(running, add_connection, monkeypatch):
    running.bucket = f"journals-{uuid.uuid4().hex}"
    running.client.create_bucket(Bucket=running.bucket)
    extra = {"endpoint_url": running.url, "region_name": "us-east-1", "config_kwargs": {"retries": {"max_attempts": 0}}}
    add_connection("store", conn_type="aws", login="dummy", password="dummy-secret", extra=extra)
    monkeypatch.setenv("AIRFLOW__MANAGED_AGENTS__JOURNAL_PATH", f"s3://store@{running.bucket}/team/a")
    return running


def new_task(key=KEY, **mode):
    task = Task(CHAIN, [FakeAgent("ask", text_for, **mode or {"replayable": True}), agent("last", {"x": Fail.OUTAGE})])
    task.shelf, task.inputs = settings.shelf_for(key), {"count": 3}
    return task


def halfway(key=KEY, **mode):
    fails(task := new_task(key, **mode), TransientAgentError, task.inputs)
    return task


@pytest.mark.parametrize(("mode", "prefix"), [("replayable", "expiring"), ("at_most_once", "kept")])
def test_a_retry_replays_from_objects_under_the_prefix_of_its_mode(s3, mode, prefix):
    task = halfway(**{mode: True})
    assert {key.rsplit("/", 2)[0] for key in s3.names()} == {f"team/a/{prefix}"}
    assert len(s3.names()) == sum("object" in value for value in task.store.values.values())
    assert len(json.dumps(task.store.values)) < 3 * len(text_for(""))
    task.shelf = settings.shelf_for(KEY)
    finishes_unpaid(task)


def test_delete_all_removes_this_task_instances_objects_and_no_others(s3):
    others = [halfway(replace(KEY, map_index=0)), halfway(replace(KEY, run_id="manual__10"), at_most_once=True)]
    theirs = s3.names()
    halfway(at_most_once=True)
    objects = halfway().shelf.objects
    assert {key.split("/")[2] for key in s3.names() - theirs} == {"kept", "expiring"}
    objects.delete_all()
    assert s3.names() == theirs
    objects.delete_all()
    for task in others:
        finishes_unpaid(task)


def test_a_delete_that_the_bucket_refuses_is_an_error(s3):
    objects = halfway().shelf.objects
    rule = {"Effect": "Deny", "Principal": "*", "Action": "s3:DeleteObject", "Resource": f"arn:aws:s3:::{s3.bucket}/*"}
    s3.client.put_bucket_policy(Bucket=s3.bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
    with pytest.raises(PermissionError, match="were not deleted"):
        objects.delete_all()


def test_an_expired_object_is_damage(s3):
    task = halfway()
    for key in s3.names():
        s3.client.delete_object(Bucket=s3.bucket, Key=key)
    task.run(task.inputs)
    assert "which is missing or has expired" in task.of("notice")[0].text
    assert len(task.toolsets[0].calls) == 6


TROUBLES = pytest.mark.parametrize(
    ("trouble", "cause"),
    [(S3.down, "Could not connect"), (S3.without_the_bucket, "bucket does not exist"), (S3.refusing, "Access Key Id")],
)


def stops(task, s3, verb, cause):
    said = f"could not be {verb}.*{s3.bucket} of .managed_agents. journal_path.*{cause}.*Check that it exists"
    assert "dummy-secret" not in str(fails(task, JournalUnavailable, task.inputs, match=said))


@TROUBLES
def test_trouble_with_the_store_is_no_damage(s3, trouble, cause):
    task = halfway()
    with trouble(s3):
        stops(task, s3, "read", cause)
    finishes_unpaid(task)


@TROUBLES
def test_a_call_whose_start_cannot_be_stored_is_not_sent(s3, trouble, cause):
    task = new_task(at_most_once=True)
    task.script, task.inputs = "await ask(text)", {"text": text_for("a")}
    with trouble(s3):
        stops(task, s3, "written", cause)
    assert task.toolsets[0].calls == []


def test_a_table_is_listed_read_and_published_on_s3(s3):
    root = f"s3://store@{s3.bucket}"
    for key, body in {"in/b.csv": b"id\n2\n", "in/a.csv": b"id\n1\n", "in/c.txt": b""}.items():
        s3.client.put_object(Bucket=s3.bucket, Key=key, Body=body)
    before, source = s3.names(), Source([f"{root}/in/*.csv", f"{root}/in/a.csv"])
    rows = [row.value for row in source]
    assert rows == [{"id": "1"}, {"id": "2"}]
    with pytest.raises(WorkflowError, match="bucket does not exist"):
        Outputs(f"{root}-absent/out.jsonl", None).prepare(source)

    outputs = Outputs(f"{root}/out/labels.parquet", f"{root}/out/failed.jsonl")
    outputs.prepare(source)
    assert s3.names() == before
    with s3.down():
        for step in (source.check_unchanged, lambda: list(source), lambda: outputs.publish(rows, [])):
            with pytest.raises(TableUnavailable, match="Could not connect"):
                step()
    source.check_unchanged()
    outputs.publish(rows, [])
    assert s3.names() - before == {"out/labels.parquet", "out/failed.jsonl"}
    assert [row.value for row in Source([outputs.result_uri, outputs.failure_uri])] == rows

    s3.client.put_object(Bucket=s3.bucket, Key="in/b.csv", Body=b"id\n3\n")
    with pytest.raises(TableUnavailable, match=r"b\.csv changed"):
        source.check_unchanged()


@pytest.mark.parametrize(
    ("glob", "prefix", "status", "code"),
    [
        ("t/*/*.jsonl", "t/north/", 500, "InternalError"),
        ("t/*/*.jsonl", "t/north/", 503, "SlowDown"),
        ("t/*/*.jsonl", "t/north/", 403, "AccessDenied"),
        ("t/north/*.jsonl", "t/north/", 503, "SlowDown"),
        ("t/**/*.jsonl", "t/", 403, "AccessDenied"),
    ],
)
def test_a_glob_whose_listing_fails_is_transient(s3, monkeypatch, glob, prefix, status, code):
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    for region in ("east", "north"):
        s3.client.put_object(Bucket=s3.bucket, Key=f"t/{region}/a.jsonl", Body=b"{}")
    source = Source(rows := f"s3://store@{s3.bucket}/{glob}")
    with s3.failing_to_list(prefix, status, code):
        for step in (lambda: Source(rows), source.check_unchanged):
            with pytest.raises(TableUnavailable, match="not listed"):
                step()


@pytest.mark.parametrize(
    ("glob", "found"),
    [
        ("t/*/*", ["t/a/1.csv", "t/b/2.csv"]),
        ("t/*/1.csv", ["t/a/1.csv"]),
        ("t/**", ["t/0.csv", "t/a/1.csv", "t/b/2.csv"]),
        ("**/b/*.csv", ["t/b/2.csv", "u/v/b/4.csv"]),
        ("t/**/.old/*.csv", ["t/.old/3.csv"]),
    ],
)
def test_a_glob_passes_over_hidden_names_and_the_markers_of_folders(s3, glob, found):
    for key in ("t/0.csv", "t/a/", "t/a/1.csv", "t/a/_SUCCESS", "t/b/2.csv", "t/c/", "t/.old/3.csv", "u/v/b/4.csv"):
        s3.client.put_object(Bucket=s3.bucket, Key=key, Body=b"")
    source = Source(f"s3://store@{s3.bucket}/{glob}")
    assert [file.key for file in source.files] == found
    source.check_unchanged()


def test_eight_processes_send_each_key_once(s3, tmp_path, monkeypatch):
    """moto takes minutes over ``RACE_KEYS=1000``."""
    monkeypatch.setenv("PYTHONPATH", str(PACKAGES), prepend=os.pathsep)
    assert_one_send_each(f"s3://store@{s3.bucket}/refunds", int(os.environ.get("RACE_KEYS", "25")), tmp_path)


def paying(s3):
    return Task("await ticket('a', key='k')", [desk(ledger=Ledger(f"s3://store@{s3.bucket}/refunds"))])


def test_a_store_that_ignores_the_condition_is_refused_each_time(s3):
    folder = folder_at(f"s3://store@{s3.bucket}/refunds", "the ledger")
    assert [folder.create("a", b"1"), folder.create("a", b"2"), folder.read("a")] == [True, False, b"1"]
    with s3.without_conditions():
        for task in paying(s3), paying(s3):
            fails(task, WorkflowError, match="let one file be created twice")
            assert task.toolsets[0].calls == []


@TROUBLES
def test_a_ledger_in_trouble_is_transient_and_nothing_is_sent(s3, trouble, cause):
    paying(s3).run()
    with trouble(s3):
        assert "dummy-secret" not in str(fails(task := paying(s3), LedgerUnavailable, match=cause))
    assert (task.run(), task.toolsets[0].calls) == ("a#1", [])


def test_a_cache_answers_another_task_and_is_a_miss_without_its_bucket(s3):
    ask = agent(cache=Cache(f"s3://store@{s3.bucket}/cache", ttl=timedelta(days=1)))
    first, second, third = (Task("await ask('a')", [ask]) for _ in range(3))
    assert first.run() == second.run() == "a#1"
    with s3.without_the_bucket():
        assert third.run() == "a#2"
    assert not any(notice.warning for notice in first.of("notice") + second.of("notice"))
    (warning,) = (notice.text for notice in third.of("notice") if notice.warning)
    assert "bucket does not exist" in warning


def test_agentcore_answers_and_keeps_its_connection_alive_on_this_botocore(add_connection, monkeypatch):
    def connect(sock, address, connect=socket.socket.connect):
        sockets.append(sock)
        connect(sock, address)

    assert botocore.__file__.startswith(str(PACKAGES))
    with served(add_connection) as server:
        sockets, hosted = [], toolset()
        monkeypatch.setattr(socket.socket, "connect", connect)
        assert "hello" in asyncio.run(Caller(hosted).send("hello", AgentCall()))
        (sock,) = sockets
        assert (server.requests, bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))) == (1, True)
        if hasattr(socket, "TCP_KEEPIDLE"):
            assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 60
