"""A schema registry on loopback, with the two calls of Confluent's REST API that are used."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.schemas, self.subjects, self.logins = [], {}, set()
        self.failure = None
        """An HTTP status to answer with, or "hang up"."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, schema):
        self.schemas.append(schema)
        return len(self.schemas)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        number = int(self.path.split("?")[0].removeprefix("/schemas/ids/"))
        if 0 < number <= len(self.server.schemas):
            self._answer(200, {"schema": self.server.schemas[number - 1]})
        else:
            self._answer(404, {"error_code": 40403, "message": "Schema not found"})

    def do_POST(self):
        schema = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["schema"]
        self.server.subjects[self.path.split("/")[2]] = schema
        self._answer(200, {"id": self.server.add(schema)})

    def _answer(self, status, body):
        self.server.logins.add(self.headers["Authorization"])
        if self.server.failure == "hang up":
            return
        if self.server.failure:
            status, body = self.server.failure, {"error_code": self.server.failure, "message": "no"}
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
