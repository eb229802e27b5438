"""As much of the Hugging Face hub as an upload needs, on a loopback port."""

import base64
import contextlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_onlyForTheMock0123456789"


@dataclass
class Hub:
    url: str = ""
    private: dict = field(default_factory=dict)  # by repository
    files: dict = field(default_factory=dict)  # by repository, and then by name
    refuses_commits: bool = False

    def answer(self, method, path, body):
        if path == "/api/whoami-v2":
            return 200, {"name": "me", "auth": {"type": "access_token"}}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        found = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/([\w-]+).*)?", path)
        if not found or found[1] not in self.private:
            return 404, {"error": "Not found"}
        name, action = found.groups()
        files = self.files.setdefault(name, {})
        if action == "auth-check":
            return (200, {}) if name.startswith("me/") else (403, {"error": "You may not write here"})
        if action == "tree":
            return 200, [{"type": "file", "path": file, "size": len(files[file]), "oid": "0"} for file in files]
        if action == "preupload":
            listed = json.loads(body)["files"]
            return 200, {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in listed]}
        if action == "commit":
            return self._commit(name, body)
        return 200, {"id": name, "private": self.private[name], "sha": "0" * 40}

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
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, answer = 401, {"error": "Invalid credentials"}
            if self.headers.get("Authorization") == f"Bearer {TOKEN}":
                status, answer = hub.answer(self.command, self.path.partition("?")[0], body)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(text := json.dumps(answer).encode())))
            self.end_headers()
            self.wfile.write(text)

        do_GET = do_POST = handle_any

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
