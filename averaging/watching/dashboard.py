"""Serves the dashboard's page, its data and the metrics."""

import contextlib
import http.server
import importlib.resources
import ipaddress
import socket
import socketserver
import threading
import urllib.parse
from typing import Any, Self

from averaging.limits import MAX_CONNECTIONS
from averaging.timeouts import REQUEST_SECONDS
from averaging.watching import metrics
from averaging.watching.timeline import Timeline
from peers.loop import BackgroundThread

POLICY = "default-src 'none'; connect-src 'self'; img-src data:; script-src 'self'; style-src 'self'"
FILES = {
    "/": ("index.html", "text/html; charset=utf-8"),
    **{f"/{name}": (name, "text/css; charset=utf-8") for name in ("page.css", "uPlot.min.css")},
    **{f"/{name}": (name, "text/javascript; charset=utf-8") for name in ("page.js", "plots.js", "uPlot.iife.min.js")},
}


class Dashboard(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, host: str, port: int) -> None:
        """Raises OSError if the port cannot be used."""
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.timeline = Timeline()
        self.is_private = ipaddress.ip_address(host).is_loopback
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}/"
        folder = importlib.resources.files(__package__) / "page"
        self.files = {route: (kind, (folder / name).read_bytes()) for route, (name, kind) in FILES.items()}
        self._seats = threading.Semaphore(MAX_CONNECTIONS)

    def __enter__(self) -> Self:
        BackgroundThread(self.serve_forever, "dashboard").start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
        self.timeline.save()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._seats.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with contextlib.suppress(OSError, ValueError):  # the browser left, or sent no URL
                super().finish_request(request, client_address)
        finally:
            self._seats.release()


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Dashboard
    timeout = REQUEST_SECONDS

    def do_GET(self) -> None:
        path = urllib.parse.urlsplit(self.path).path
        timeline = self.server.timeline
        if self.server.is_private and not _names_this_machine(self.headers.get("Host", "localhost")):
            self.send_error(403, "Open this page as localhost")  # or any site could read it, by rebinding its DNS name
        elif path in self.server.files:
            self._answer(*self.server.files[path])
        elif path == "/status.json":
            self._answer("application/json", timeline.as_json())
        elif path == "/metrics":
            self._answer(metrics.CONTENT_TYPE, metrics.exposition(timeline.latest))
        else:
            self.send_error(404)

    def log_message(self, format: str, *args: Any) -> None:
        """A page that polls every second would fill the terminal."""

    def _answer(self, kind: str, body: bytes) -> None:
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", POLICY)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)


def _names_this_machine(host: str) -> bool:
    name = urllib.parse.urlsplit(f"//{host}").hostname or ""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost"
