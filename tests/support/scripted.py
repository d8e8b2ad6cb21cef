"""A real HTTP server whose model is a function of the prompt."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.tiny import make_tokenizer

TOKENIZER = make_tokenizer()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        prompt = TOKENIZER.decode(body["prompt"])
        self.server.prompts.append(prompt)
        self.server.keys.add(self.headers["authorization"])
        reply = self.server.script(prompt)
        text, confidences = reply if isinstance(reply, tuple) else (reply, None)
        ids = TOKENIZER.encode(text)
        finish, ids = "length" if len(ids) > body["max_tokens"] else "stop", ids[: body["max_tokens"]]
        choice = {"text": TOKENIZER.decode(ids), "token_ids": ids, "finish_reason": finish}
        if confidences:  # spread evenly over the tokens
            each = [confidences[index * len(confidences) // len(ids)] for index in range(len(ids))]
            choice["logprobs"] = {"top_logprobs": [{str(rank): -value for rank in range(20)} for value in each]}
        content = json.dumps({"choices": [choice]})
        self.send_response(200)
        self.end_headers()
        self.wfile.write((f"data: {content}\n\n" if body.get("stream") else content).encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def scripted(script):
    """`script` gives a prompt's reply, or that and its confidences. The server has a `url`, `prompts` and `keys`."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.script, server.prompts, server.url = script, [], f"http://127.0.0.1:{server.server_port}"
        server.keys = set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
