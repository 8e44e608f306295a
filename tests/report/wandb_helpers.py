"""Read what W&B wrote to disk, and stand in for its server."""

import gzip
import json
import os
import struct
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4


@contextmanager
def isolated_wandb(folder, **variables):
    """No key, no settings and no host but those given; nothing is reported to anyone."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        folders = dict.fromkeys(["WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"], str(folder / "wandb-home"))
        quiet = {"WANDB_ERROR_REPORTING": "false", "WANDB__DISABLE_STATS": "true", "WANDB_SILENT": "true"}
        nowhere = {"NETRC": str(folder / "no-netrc"), "WANDB_BASE_URL": "http://127.0.0.1:9"}
        for name, value in (folders | quiet | nowhere | variables).items():
            patch.setenv(name, value)
        # The system monitor would ask a cloud's metadata service about the host.
        patch.setenv("WANDB__STATS_COREWEAVE_METADATA_BASE_URL", os.environ["WANDB_BASE_URL"])
        patch.chdir(folder)
        wandb.teardown()
        try:
            yield
        finally:
            wandb.teardown()


def records(path):
    """A `.wandb` file is a LevelDB log: blocks of chunks, each with a checksum, a length and a kind."""
    raw, at, pending = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(raw):
        if (left := BLOCK - at % BLOCK) < HEADER:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", raw, at)
        pending += raw[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""


def _as_dict(items):
    tree = {}
    for item in items:
        *parents, name = item.nested_key or [item.key]
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = json.loads(item.value_json)
    return tree


class LoggedRun:
    def __init__(self, folder):
        (path,) = folder.glob("*.wandb")
        found = list(records(path))
        self.folder = folder
        self.run = next(record.run for record in found if record.HasField("run"))
        self.config = _as_dict([*self.run.config.update, *(item for record in found for item in record.config.update)])
        self.history = [_as_dict(record.history.item) for record in found if record.HasField("history")]
        self.preempting = any(record.HasField("preempting") for record in found)
        self.exit_code = next((record.exit.exit_code for record in found if record.HasField("exit")), None)
        self.summary = _as_dict(item for record in found for item in record.summary.update)

    def table(self, name):
        table = json.loads((self.folder / "files" / self.summary[name]["path"]).read_text())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def logged_runs(run_dir):
    return [LoggedRun(folder) for folder in sorted(run_dir.glob("wandb/offline-run-*"))]


@contextmanager
def server(answer):
    """A loopback server. `answer` takes a request's JSON body and returns the reply's `data`, or None for a 503."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
            data = answer(json.loads(body)) if self.path == "/graphql" else None
            reply = json.dumps({"data": data}).encode()
            self.send_response(503 if data is None else 200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.handle_error = lambda *_: None  # the client hangs up on a late answer
        threading.Thread(target=running.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{running.server_port}"
        finally:
            running.shutdown()
