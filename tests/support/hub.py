"""A hub with one model, on loopback, for the real `huggingface_hub` to download from."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

MODEL, COMMIT = "acme/tiny", "a" * 40


@contextlib.contextmanager
def serving_hub(folder, cache, refused=()):
    """Serve `folder` as MODEL at COMMIT, with `cache` as the hub's cache. Yields the names that are downloaded."""
    from huggingface_hub import constants

    files = {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }
    downloaded = []

    def etag(name):
        return (hashlib.sha256 if name.endswith(".safetensors") else hashlib.sha1)(files[name]).hexdigest()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            name = path.partition("/resolve/")[2].partition("/")[2]
            status, headers, body = 200, {"X-Repo-Commit": COMMIT}, b""
            if "/tree/" in path:
                listing = [{"type": "file", "path": one, "size": len(files[one]), "oid": etag(one)} for one in files]
                body = json.dumps(listing).encode()
            elif path.startswith("/api/"):
                body = json.dumps({"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}).encode()
            elif name in refused:
                status = 403
            elif name in files:
                headers["ETag"], body = etag(name), files[name]
                downloaded.extend([name] * (self.command == "GET"))
            else:
                status, headers["X-Error-Code"] = 404, "EntryNotFound"
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}"}
        settings |= {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        try:
            with mock.patch.multiple(constants, **settings):
                yield downloaded
        finally:
            server.shutdown()


def cache_config_and_weights():
    """Leave in the cache what `AutoModel.from_pretrained` does."""
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "model.safetensors"):
        hf_hub_download(MODEL, name)
