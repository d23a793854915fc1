"""HTTP servers on loopback."""

import contextlib
import functools
import http.server
import re
import threading
from pathlib import Path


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


def file_server(folder, ranges=True, drop_every=None):
    """Counts the bytes of tars that it sends, and cuts every n-th of those answers off half way."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            path = Path(self.translate_path(self.path))
            if path.suffix != ".tar" or not path.exists():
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
