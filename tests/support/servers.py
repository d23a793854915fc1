"""HTTP servers on loopback."""

import contextlib
import functools
import hashlib
import http.server
import json
import re
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit


@contextlib.contextmanager
def serving(handler, port=0):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", port), handler)
    server.url, server.sent, server.requests = f"http://127.0.0.1:{server.server_port}", 0, 0
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def file_server(folder, ranges=True, drop_every=None, intercept=lambda request: None):
    """Counts the bytes of data files that it sends, and cuts every n-th of those answers off half way.

    `intercept` may answer a request in its place, with a status, headers and a body.
    """

    class Handler(http.server.SimpleHTTPRequestHandler):
        def intercepted(self):
            if answer := intercept(self):
                status, headers, body = answer
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")
            return answer

        def do_HEAD(self):
            return self.intercepted() or super().do_HEAD()

        def do_GET(self):
            if self.intercepted():
                return None
            path = Path(self.translate_path(self.path))
            if path.suffix not in (".tar", ".parquet") or not path.exists():
                return super().do_GET()
            data = path.read_bytes()
            wanted = ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if wanted:
                data = data[int(wanted[1]) : int(wanted[2]) + 1]
            self.server.requests += 1
            self.server.sent += len(data)
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            dropped = drop_every and self.server.requests % drop_every == 0
            return self.wfile.write(data[: len(data) // 2] if dropped else data)

        def log_message(self, *_):
            pass

    return serving(functools.partial(Handler, directory=folder))


def hub_server(folder, name):
    """The part of the Hugging Face Hub's API that lists and sends one dataset's files."""

    def entry(path):
        kind, digest = "file" if path.is_file() else "directory", hashlib.sha1(bytes(path)).hexdigest()
        return {
            "type": kind,
            "path": str(path.relative_to(folder)),
            "size": path.stat().st_size,
            "oid": digest,
        }

    def answer(request):
        url = urlsplit(request.path)
        path = unquote(url.path)
        if file := re.fullmatch(f"/datasets/{name}/resolve/main(/.+)", path):
            request.path = file[1]
            return None
        if tree := re.fullmatch(f"/api/datasets/{name}/tree/main/?(.*)", path):
            pattern = "**/*" if "recursive=true" in url.query.lower() else "*"
            return 200, {}, json.dumps([entry(path) for path in (folder / tree[1]).glob(pattern)]).encode()
        if re.fullmatch(f"/api/datasets/{name}(/revision/main)?", path):
            return 200, {}, json.dumps({"id": name}).encode()
        return 404, {"X-Error-Code": "RepoNotFound"}, b"{}"

    return file_server(folder, intercept=answer)
