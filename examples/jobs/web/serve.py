"""A replica: it answers with its own id and its agent's name."""

import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

GREETING = f"hello from {os.environ['OFFERD_TASK_ID']} on {os.environ['OFFERD_AGENT']}\n".encode()


class Greeter(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(GREETING)))
        self.end_headers()
        self.wfile.write(GREETING)


ThreadingHTTPServer((os.environ["BIND"], int(os.environ["OFFERD_PORT_0"])), Greeter).serve_forever()
