"""Runs ``managed-agents`` on a task instance in memory, behind as much of Airflow's REST API as it needs."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote, urlsplit

from click.testing import CliRunner

from airflow_managed_agents.cli import main

TASK = "/api/v2/dags/d/dagRuns/r/taskInstances/t"
TOKEN = "dummy." + base64.urlsafe_b64encode(b'{"sub": "1"}').decode().rstrip("=") + ".dummy"


class _Api(BaseHTTPRequestHandler):
    def do_GET(self):
        task = self.server.task
        entries = [{"key": key, "value": value} for key, value in task.values.items()]
        replies = {
            "/ui/auth/me": {"id": "1", "username": "admin"},
            TASK: {"state": task.state, "try_number": task.ti.try_number, "max_tries": task.ti.max_tries},
            f"{TASK}/state-store": {"task_state_store": entries, "total_entries": len(entries)},
        }
        if (path := urlsplit(self.path).path) in replies:
            self._reply(replies[path])
        else:  # This server lacks the plugin.
            self.send_error(404)

    def do_PUT(self):
        key = unquote(urlsplit(self.path).path.removeprefix(f"{TASK}/state-store/"))
        self.server.task.values[key] = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["value"]
        self._reply({})

    def _reply(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


def command(task, verb, *options):
    """Return what the command prints. It must succeed."""
    with HTTPServer(("127.0.0.1", 0), _Api) as server:
        server.task = task
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        which = ["--dag=d", "--run=r", "--task=t", f"--url=http://127.0.0.1:{server.server_port}", f"--token={TOKEN}"]
        try:
            result = CliRunner().invoke(main, [verb, *which, *options], catch_exceptions=False)
        finally:
            server.shutdown()
    assert result.exit_code == 0, result.output
    return result.stdout


def show(task):
    return json.loads(command(task, "show", "--json"))


def settle(task, *options):
    """Settle the one call whose outcome is unknown."""
    (call,) = show(task)["unknown"]
    command(task, "settle", f"--call={call}", *options)
