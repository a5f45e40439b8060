"""Real servers on loopback: as the command starts them, or in a thread that a test can reach."""

import base64
import io
import json
import os
import re
import socket
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from functools import cache, cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import jsonschema
import openai
import uvicorn
import yaml
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from echoic.serve.app import make_app
from echoic.serve.connections import ImpatientProtocol
from echoic.serve.models import ModelPlan, load_models
from echoic.serve.settings import ServerSettings

from support.commands import COMMAND
from support.data import data_file
from support.waiting import until

HELLO = [{"role": "user", "content": "Hello"}]


class Server:
    def __init__(self, port, key="none"):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.http = httpx2.Client(base_url=self.url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    @cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=self.openai.api_key, max_retries=0)

    def post(self, route, status=200, **body):
        path = route if route.startswith("/") else f"/v1/{route}"
        headers = {"Content-Type": "application/json"}
        reply = self.http.post(path, content=json.dumps(body), headers=headers)
        assert reply.status_code == status, reply.text
        if status != 200:
            more = set() if "messages" in path else {"param", "code"}
            assert set(reply.json()["error"]) == {"message", "type", *more}
            return reply.json()["error"]
        if body.get("stream"):
            lines = re.findall("^data: (.*)", reply.text, re.MULTILINE)
            return [json.loads(line) for line in lines if line != "[DONE]"]
        return reply.json()

    def open_socket(self, route, **body):
        """A request whose reply no one reads."""
        connection, data = socket.create_connection(("127.0.0.1", self.port)), json.dumps(body)
        head = f"POST /v1/{route} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode())
        return connection

    def metric(self, name, **labels):
        found = [
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"echoic_{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(found) if found else None


@contextmanager
def command_server(*arguments, key="none", env=()):
    with tempfile.NamedTemporaryFile() as file:
        command = [*COMMAND, "serve", *map(str, arguments), "--port", "0"]
        process = subprocess.Popen(command, stderr=file, env=os.environ | dict(env))
        log = Path(file.name).read_text
        try:
            until(lambda: process.poll() is not None or "serving" in log(), 300)
            assert process.poll() is None, log()
            server = Server(int(re.search(r"at http://.*:(\d+)", log())[1]), key)
            server.process, server.log = process, log
            yield server
            assert "Traceback" not in log(), log()
        finally:
            process.kill()
            process.wait()


@contextmanager
def thread_server(model, llm_settings=(), **changes):
    plan = ModelPlan(str(model), ["tiny"], dict(llm_settings))
    with load_models([plan], None) as models, socket.create_server(("127.0.0.1", 0)) as listener:
        app = make_app(models, ServerSettings(**changes))
        runner = uvicorn.Server(
            uvicorn.Config(
                app,
                http=ImpatientProtocol,
                log_config=None,
                lifespan="off",
                timeout_graceful_shutdown=1,
            )
        )
        thread = threading.Thread(target=runner.run, args=([listener],), daemon=True)
        thread.start()
        server = Server(listener.getsockname()[1])
        server.llm = models[0].llm
        try:
            yield server
        finally:
            runner.should_exit = True
            thread.join()


@contextmanager
def mock_site(answer):
    """`answer(handler)` writes each reply. It yields its address and the paths asked for."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            answer(self)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.handle_error = lambda *_: None
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{site.server_port}", paths
        site.shutdown()


def png(width, height, colour="red"):
    file = io.BytesIO()
    Image.new("RGB", (width, height), colour).save(file, "PNG")
    return file.getvalue()


def about_picture(source):
    if isinstance(source, bytes):
        source = f"data:image/png;base64,{base64.b64encode(source).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": source}}, {"type": "text", "text": "What?"}]
    return [{"role": "user", "content": parts}]


def _allow_null(node):
    """The specification mixes in OpenAPI 3.0's `nullable`."""
    if isinstance(node, list):
        return list(map(_allow_null, node))
    if not isinstance(node, dict):
        return node
    node = {key: _allow_null(value) for key, value in node.items()}
    return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node


@cache
def _specification():
    text = data_file("openai/openapi.yaml").read_text()
    return _allow_null(yaml.load(text, yaml.CSafeLoader)["components"])


def assert_conforms(body, name):
    schema = {"$ref": f"#/components/schemas/{name}", "components": _specification()}
    jsonschema.Draft202012Validator(schema).validate(body)
