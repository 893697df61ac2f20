"""PostgreSQL, Redis and moto's S3 server, each on a loopback port and in a folder of its own."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import boto3

from airflow_managed_agents._rig.airflow_client import wait_until
from tests.support.relay import relay_to

#: s3fs, moto and the botocore that they need: see the Makefile.
S3_PACKAGES = Path(sys.prefix) / "s3"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def program(name):
    # Debian keeps PostgreSQL's programs off the PATH.
    folders = [*sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True), os.environ["PATH"]]
    if path := shutil.which(name, path=os.pathsep.join(map(str, folders))):
        return path
    raise RuntimeError(f"{name} was not found. Install the packages postgresql and redis-server.")


class Service(ExitStack):
    """A subclass gives ``command``."""

    user, last_signal = None, signal.SIGKILL

    def __enter__(self):
        self.port, self.password, self._process = free_port(), secrets.token_hex(16), None
        with ExitStack() as undo:
            self.folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="managed-agents-cluster-")))
            undo.callback(self.crash)
            self.prepare()
            self.start()
            self.push(undo.pop_all())
        return self

    def prepare(self):
        pass

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(self.command(), stdout=log, stderr=log, cwd=self.folder, user=self.user)

        def check():
            assert self._process.poll() is None, (self.folder / "log").read_text()

        wait_until(self.is_ready, f"{type(self).__name__} to start", timeout=180, check=check)

    def crash(self):
        """End it with no shutdown."""
        if self._process:
            self._process.send_signal(self.last_signal)
            self._process.wait()


class Postgres(Service):
    user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
    last_signal = signal.SIGQUIT  # It takes its backends along, and must recover at its next start.

    @property
    def url(self):
        return f"postgresql+psycopg2://airflow:{self.password}@127.0.0.1:{self.port}/postgres"

    def prepare(self):
        (self.folder / "password").write_text(self.password)
        if self.user:
            for path in (self.folder, self.folder / "password"):
                shutil.chown(path, self.user)
        options = ["--username=airflow", "--auth=scram-sha-256", "--pwfile=password", "--encoding=UTF8", "--no-locale"]
        command = [program("initdb"), "--no-sync", *options, "data"]
        subprocess.run(command, cwd=self.folder, user=self.user, stdout=subprocess.DEVNULL, check=True)

    def command(self):
        return [program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]

    def is_ready(self):
        return subprocess.call([program("pg_isready"), "--quiet", "--host=127.0.0.1", f"--port={self.port}"]) == 0

    def dump(self):
        """All that the database holds, as SQL."""
        command = [program("pg_dump"), "--host=127.0.0.1", f"--port={self.port}", "--username=airflow", "postgres"]
        return subprocess.check_output(command, env=os.environ | {"PGPASSWORD": self.password})


class Redis(Service):
    @property
    def url(self):
        return f"redis://:{self.password}@127.0.0.1:{self.port}/0"

    def command(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", self.password, "--save", ""]
        return [program("redis-server"), *options]


class Bucket(Service):
    """moto keeps its objects in memory. So Airflow reaches it through a relay, and an outage is a cut of that."""

    name, uri = "lake", "s3://store@lake"

    def __enter__(self):
        super().__enter__()
        self.relay = self.enter_context(relay_to(self.port))
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": self.password}
        self._s3 = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{self.port}", region_name="us-east-1", **keys)
        self._s3.create_bucket(Bucket=self.name)
        return self

    def command(self):
        path = f"PYTHONPATH={os.environ['PYTHONPATH']}{os.pathsep}{S3_PACKAGES}"
        return ["env", path, sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={self.port}"]

    def connection(self):
        """The fields of the connection ``store``."""
        extra = {"endpoint_url": f"http://127.0.0.1:{self.relay.port}", "region_name": "us-east-1"}
        extra["config_kwargs"] = {"retries": {"max_attempts": 1}}
        return {"conn_type": "aws", "login": "dummy", "password": self.password, "extra": extra}

    def put(self, key, text):
        self._s3.put_object(Bucket=self.name, Key=key, Body=text.encode())

    def objects(self, prefix):
        """Their contents, by key."""
        pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        keys = [item["Key"] for page in pages for item in page.get("Contents", [])]
        return {key: self._s3.get_object(Bucket=self.name, Key=key)["Body"].read() for key in keys}
