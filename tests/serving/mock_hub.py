"""As much of the Hugging Face hub as an upload and a download need, on a loopback port."""

import base64
import contextlib
import hashlib
import json
import os
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from huggingface_hub import constants

TOKEN = "hf_onlyForTheMock0123456789"


@dataclass
class Hub:
    url: str = ""
    private: dict = field(default_factory=dict)  # by repository
    files: dict = field(default_factory=dict)  # by repository, and then by name
    refuses_commits: bool = False
    failing: set = field(default_factory=set)  # the files for which it answers 503
    is_mirror: bool = False  # which lists no files, and whose 404 has none of the hub's headers
    history: dict = field(default_factory=dict)  # the files of each commit that has been main, by the commit
    tags: dict = field(default_factory=dict)  # the commit of each
    requests: list = field(default_factory=list)  # the method and the path of each

    def commit_of(self, name, revision="main"):
        """main follows `files`, and so moves when a test changes those."""
        if revision != "main":
            return self.tags.get(revision, revision if revision in self.history else None)
        files = dict(self.files.get(name, {}))
        self.history[commit := hashlib.sha1(repr((name, sorted(files.items()))).encode()).hexdigest()] = files
        return commit

    def download(self, name, revision, file):
        """Return the status, the content and the headers."""
        if file in self.failing:
            return 503, b"", {}
        if (commit := self.commit_of(name, revision)) is None:
            return 404, b"", {"X-Error-Code": "RevisionNotFound"}
        headers = {"X-Repo-Commit": commit}
        if (content := self.history[commit].get(file)) is None:
            return 404, b"", {} if self.is_mirror else headers | {"X-Error-Code": "EntryNotFound"}
        return 200, content, headers | {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}

    def answer(self, method, path, body):
        if path == "/api/whoami-v2":
            return 200, {"name": "me", "auth": {"type": "access_token"}}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        found = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/([\w-]+)(?:/(\w+))?.*)?", path)
        if not found or found[1] not in self.private:
            return 404, {"error": "Not found"}
        name, action, revision = found.groups()
        files = self.files.setdefault(name, {})
        if action == "auth-check":
            return (200, {}) if name.startswith("me/") else (403, {"error": "You may not write here"})
        if action == "tree":
            if self.is_mirror:
                return 404, {"error": "Not found"}
            files = self.history[self.commit_of(name, revision)]
            return 200, [{"type": "file", "path": file, "size": len(files[file]), "oid": "0"} for file in files]
        if action == "preupload":
            listed = json.loads(body)["files"]
            return 200, {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in listed]}
        if action == "commit":
            return self._commit(name, body)
        return 200, {"id": name, "private": self.private[name], "sha": self.commit_of(name, revision or "main")}

    def _create(self, request):
        name = f"{request.get('organization') or 'me'}/{request['name']}"
        exists = name in self.private
        self.private.setdefault(name, bool(request.get("private") or request.get("visibility") == "private"))
        return 409 if exists else 200, {"url": f"{self.url}/{name}"}

    def _commit(self, name, body):
        if self.refuses_commits:
            return 400, {"error": f"The storage of {TOKEN} is full"}
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                self.files[name][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.files[name][line["value"]["path"]]
        return 200, {"commitUrl": f"{self.url}/{name}/commit/{'1' * 40}", "commitOid": "1" * 40}


@contextlib.contextmanager
def running_hub():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def handle_any(self):
            hub.requests.append((self.command, self.path))
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, answer, headers = 401, {"error": "Invalid credentials"}, {"Content-Type": "application/json"}
            if found := re.fullmatch(r"/([^/]+/[^/]+)/resolve/(\w+)/(.*)", self.path):
                status, answer, headers = hub.download(*found.groups())
            elif self.headers.get("Authorization") == f"Bearer {TOKEN}":
                status, answer = hub.answer(self.command, self.path.partition("?")[0], body)
            content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(content))}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        do_GET = do_HEAD = do_POST = handle_any

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()


@contextlib.contextmanager
def talking_to(url, token=TOKEN):
    """The mock is the only hub, and this the only token, of the process and of any that it starts."""
    variables = {"HF_ENDPOINT": url, "HF_TOKEN": token, "HF_TOKEN_PATH": os.devnull, "HF_HUB_DISABLE_XET": "1"}
    variables |= {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    settings = {"ENDPOINT": url, "HF_TOKEN_PATH": os.devnull, "HF_HUB_DISABLE_XET": True}
    settings["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
    with mock.patch.dict(os.environ, variables), mock.patch.multiple(constants, **settings):
        yield
