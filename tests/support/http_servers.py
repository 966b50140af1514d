"""HTTP servers on loopback that simulate an unrelated service and a reverse proxy."""

import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@contextmanager
def run_http_server(create_response, host="127.0.0.1", port=0):
    """Yield a server that responds with `create_response(request)`, and records its `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests.append(self)
            response = create_response(self)
            self.send_response(response.status_code)
            for name, value in response.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.content)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    with Server((host, port), Handler) as server:
        server.requests = []
        server.url = str(httpx.URL(scheme="http", host=host, port=server.server_port))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def run_unrelated_server(host="127.0.0.1", port=0):
    """Return a context manager for a server that responds to every request with 401."""
    return run_http_server(lambda _: httpx.Response(401), host, port)


@contextmanager
def run_reverse_proxy(prefix, upstream_url):
    """Yield a proxy that forwards paths under `prefix` to `upstream_url`, without the prefix."""

    def forward_request(request):
        if not request.path.startswith(f"{prefix}/"):
            return httpx.Response(404)
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        url = upstream_url + request.path.removeprefix(prefix)
        response = upstream.request(
            request.command, url, headers=request.headers.items(), content=body
        )
        response.headers.pop("Transfer-Encoding", None)  # The body is already fully buffered.
        return response

    with httpx.Client(trust_env=False) as upstream, run_http_server(forward_request) as proxy:
        yield proxy
