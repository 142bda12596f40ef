"""Serves the playground's page, to this machine alone, and answers that page's requests."""

import json
import re
import secrets
import sys
import threading
import webbrowser
from contextlib import closing, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from pydantic import ValidationError

from jaxffn.errors import BAD_INPUT, SpecError
from jaxffn.play.session import Request, Session
from jaxffn.plots.scene import asset

MOST_BYTES = 16_384  # of a request
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Server(ThreadingHTTPServer):
    def __init__(self, session: Session, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.session, self.lock = session, threading.Lock()
        # Other users of this machine can reach its loopback, so a table's page gets a secret path.
        self.root = f"/{secrets.token_urlsafe(16)}/" if session.has_table else "/"
        self.hosts = [f"{name}:{self.server_port}" for name in ("127.0.0.1", "localhost")]
        self.files = {
            "": ("text/html", asset("page.html", "play")),
            "page.css": ("text/css", asset("scene.css") + asset("page.css", "play")),
            "page.js": ("text/javascript", asset("scene.js") + asset("page.js", "play")),
        }

    @property
    def url(self) -> str:
        return f"http://{self.hosts[0]}{self.root}"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # as when a tab is closed
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self) -> None:
        name = self._name()
        if name in self.server.files:
            self._send(*self.server.files[name])
        else:
            self.send_error(HTTPStatus.FORBIDDEN if name is None else HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        # Another site can send this type only after asking, and is never told that it may.
        if self._name() != "ask" or self.headers.get_content_type() != "application/json":
            self.send_error(HTTPStatus.FORBIDDEN)
        elif not re.fullmatch("[0-9]{1,8}", length) or int(length) > MOST_BYTES:
            self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        else:
            self._send("application/json", json.dumps(self._answer(self.rfile.read(int(length)))))

    def _name(self) -> str | None:
        """What is asked for; None unless the request is for this server, and from its own page."""
        host, root = self.headers.get("Host"), self.server.root
        origin = self.headers.get("Origin")
        is_own = host in self.server.hosts and origin in (None, f"http://{host}")
        start, name = self.path[: len(root)], self.path[len(root) :]
        return name if is_own and secrets.compare_digest(start.encode(), root.encode()) else None

    def _answer(self, body: bytes) -> dict[str, Any]:
        try:
            request = Request.model_validate_json(body)
            with self.server.lock:
                return self.server.session.answer(request)
        except ValidationError as error:
            first = error.errors()[0]
            names = [part for part in first["loc"] if isinstance(part, str)] or ["request"]
            return {"error": f"{names[-1].replace('_', ' ').capitalize()}: {first['msg'].lower()}."}
        except BAD_INPUT as error:
            return {"error": str(error)}

    def _send(self, kind: str, text: str) -> None:
        body = text.encode()
        self.send_response(HTTPStatus.OK)
        own = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (HEADERS | own).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Thirty requests a second would bury any notice."""


def serve(session: Session, port: int) -> None:
    """Until Ctrl-C."""
    try:
        server = Server(session, port)
    except (OSError, OverflowError) as error:
        raise SpecError(f"Cannot listen on port {port} ({error}). Leave --port out.") from None
    with closing(session), server, suppress(KeyboardInterrupt):
        print(f"The playground is at {server.url}\nPress Ctrl-C to end it.", flush=True)
        if sys.stdout.isatty():
            threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
        server.serve_forever()
    server.lock.acquire(timeout=10)  # a request that is under way ends first, and none begins
