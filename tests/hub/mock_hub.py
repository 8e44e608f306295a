"""A Hugging Face Hub on loopback that lists its calls, and the settings that point a process at it."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

_API = re.compile(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/(?:(dataset)s/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # (kind, name): {branch or commit: (commit, files)}
        self.gated, self.private = set(), set()
        self.claimed_commit = None  # what the API says in place of the true one, as an outdated mirror does
        self.role = "write"  # of every token; None refuses them
        self.calls = []  # (token, "GET /path")
        self.fault = lambda number, call: None  # the status with which to fail a call
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, kind, name, files, branch="main"):
        if isinstance(files, Path):
            files = {path.name: path.read_bytes() for path in files.iterdir()}
        files = {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.repositories.setdefault((kind, name), {}).update(dict.fromkeys((branch, commit), (commit, files)))
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(url.path)
        with hub.lock:
            hub.calls.append((self.headers.get("Authorization", "").removeprefix("Bearer "), f"{self.command} {path}"))
            status = hub.fault(len(hub.calls), hub.calls[-1][1])
        if status:
            return self.reply(status, {"error": "Try again"})
        if (answer := self.upload(path, body)) is not None:
            return self.reply(*answer)
        if not (route := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return self.reply(404, {})
        kind, name, action, revision, inside = route.groups()
        if (revisions := hub.repositories.get((kind or "model", name))) is None:
            return self.reply(401, {}, error="RepoNotFound")
        if (revision or "main") not in revisions:
            return self.reply(404, {}, error="RevisionNotFound")
        commit, files = revisions[revision or "main"]
        entries = _entries(files)
        if action in (None, "revision"):
            commit, siblings = hub.claimed_commit or commit, [{"rfilename": file} for file in files]
            return self.reply(200, {"id": name, "sha": commit, "private": name in hub.private, "siblings": siblings})
        if action == "paths-info":
            return self.reply(200, [entries[file] for file in parse_qs(body.decode())["paths"] if file in entries])
        if action == "tree":
            prefix, recursive = f"{inside}/" if inside else "", "recursive=true" in url.query.lower()
            below = {file.removeprefix(prefix): entry for file, entry in entries.items() if file.startswith(prefix)}
            if below:
                return self.reply(200, [entry for file, entry in below.items() if recursive or "/" not in file])
        elif name in hub.gated:
            return self.reply(401, {}, error="GatedRepo")
        elif inside in files:
            return self.reply(200, files[inside], commit=commit, etag=entries[inside]["oid"])
        return self.reply(404, {}, error="EntryNotFound", commit=commit)

    do_HEAD = do_POST = do_GET

    def upload(self, path, body):
        """The status and content of the answer to a call that an upload makes."""
        hub, name = self.server, "/".join(path.split("/")[3:5])
        if path == "/api/whoami-v2":
            return (200, {"name": "owner", "auth": {"accessToken": {"role": hub.role}}}) if hub.role else (401, {})
        if path.endswith("/auth-check/write"):
            return (200 if hub.role == "write" else 403), {}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            if not (exists := ("model", name) in hub.repositories):
                hub.push("model", name, {".gitattributes": ""})
                hub.private |= {name} if asked.get("private") or asked.get("visibility") == "private" else set()
            return 409 if exists else 200, {"url": f"{hub.url}/{name}"}
        if path.endswith("/preupload/main"):
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": file["path"], **mode} for file in json.loads(body)["files"]]}
        if path.endswith("/commit/main"):
            files = dict(hub.repositories["model", name]["main"][1])
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            commit = hub.push("model", name, files)
            return 200, {"commitOid": commit, "commitUrl": f"{hub.url}/{name}/commit/{commit}"}
        return None

    def reply(self, status, content, *, error=None, commit=None, etag=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        headers = {"Content-Length": len(body), "X-Error-Code": error, "X-Repo-Commit": commit, "ETag": etag}
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _entries(files):
    folders = {str(parent) for path in files for parent in Path(path).parents} - {"."}
    return {folder: {"type": "directory", "path": folder, "oid": "0" * 40} for folder in folders} | {
        path: {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for path, data in files.items()
    }


@dataclass(frozen=True)
class Client:
    """What HF_ENDPOINT, HF_HOME and HF_HUB_OFFLINE would do, had the libraries not read them at import."""

    url: str
    home: Path
    offline: bool = False
    resolves: bool = True  # otherwise `datasets`, which is slow to import, is only kept offline

    def __call__(self, patch):
        from huggingface_hub import HfFileSystem, constants, hf_api
        from transformers.utils.hub import hf_api as transformers_api

        settings = {
            constants: {
                "ENDPOINT": self.url,
                "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
                "HF_HUB_CACHE": str(self.home / "hub"),
                "HF_TOKEN_PATH": str(self.home / "token"),
                "HF_HUB_OFFLINE": self.offline,
                "HF_HUB_DISABLE_XET": True,
                "AGENT_HARNESSES_PATH": str(self.home / "agents.json"),
            },
        }
        if self.resolves:
            import datasets

            settings[datasets.config] = {
                "HF_ENDPOINT": self.url,
                "HUB_DATASETS_URL": self.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
                "HF_DATASETS_CACHE": self.home / "datasets",
                "HF_HUB_OFFLINE": self.offline,
                # These two call other hosts.
                "USE_PARQUET_EXPORT": False,
                "HF_UPDATE_DOWNLOAD_COUNTS": False,
            }
        else:
            patch.setenv("HF_DATASETS_OFFLINE", "1")
        for module, values in settings.items():
            for name, value in values.items():
                patch.setattr(module, name, value)
        for api in (hf_api.api, transformers_api()):
            patch.setattr(api, "endpoint", self.url)
        patch.setattr("huggingface_hub.utils._detect_agent._registry", None)
        patch.setenv("HF_TOKEN", "dummy")
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setattr("sft_app.hub.calls.RETRY_SECONDS", (0, 0))
        patch.setattr("huggingface_hub.utils._http.time", _NoWaiting())
        HfFileSystem.clear_instance_cache()


class _NoWaiting:
    def sleep(self, seconds):
        pass
