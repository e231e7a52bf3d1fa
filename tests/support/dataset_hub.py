"""A loopback server that answers as the Hugging Face Hub does, for one data set."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit


class _Hub(ThreadingHTTPServer):
    def __init__(self, repository, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repository, self.files, self.bytes_sent = repository, files, 0

    @property
    def commit(self):
        return hashlib.sha1(b"".join(self.files.values())).hexdigest()

    def environment(self, cache):
        """Return the variables that point a new process here, and nowhere else."""
        return {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }

    def entries(self):
        folders = {str(parent) for name in self.files for parent in PurePosixPath(name).parents} - {"."}
        entries = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in self.files.items()]
        return entries + [{"type": "directory", "path": folder, "oid": "0"} for folder in sorted(folders)]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        _, found, rest = unquote(url.path).partition(f"/datasets/{hub.repository}")
        kind, revision, path = [*rest.strip("/").split("/", 2), "", ""][:3]
        if not found:
            self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif revision not in ("", "main", hub.commit):
            self._reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif kind in ("", "revision"):
            self._json({"id": hub.repository, "sha": hub.commit})
        elif kind == "paths-info":
            wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            self._json([entry for entry in hub.entries() if entry["path"] in wanted])
        elif kind == "tree" and (under := [e for e in hub.entries() if not path or e["path"].startswith(f"{path}/")]):
            is_recursive = "recursive=true" in url.query.lower()
            self._json([entry for entry in under if is_recursive or entry["path"].rpartition("/")[0] == path])
        elif kind == "resolve" and path in hub.files:
            self._file(hub.files[path])
        else:
            self._reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_POST = do_GET

    def _file(self, data):
        headers = {"ETag": f'"{hashlib.sha1(data[:1000]).hexdigest()}"'}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(asked[1]), min(int(asked[2] or len(data)), len(data) - 1)
            self._reply(206, data[first : last + 1], headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"})
        else:
            self._reply(200, data, headers)

    def _json(self, value):
        self._reply(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _reply(self, status, body, headers):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), "X-Repo-Commit": self.server.commit, **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.server.bytes_sent += len(body)
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve_dataset(repository, files):
    """Serve `files`, a mapping from path to bytes, as the data set `repository`."""
    with _Hub(repository, files) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
