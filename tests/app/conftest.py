import asyncio
import socket
import threading
from contextlib import ExitStack
from pathlib import Path

import httpx
import openai
import pytest
import torch
import uvicorn
from transformers import AutoModelForCausalLM, AutoTokenizer

from hornbeam.app.server import create_app
from hornbeam.app.service import Service
from hornbeam.app.settings import Settings
from tests.server import serve, wait_for

PLUGINS = [
    f"{name}={Path(__file__).with_name('plugins.py')}:{name}"
    for name in ("fail_at", "slow", "hold")
]


@pytest.fixture(scope="session")
def model(tiny):
    return tiny()


@pytest.fixture(scope="session")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="session")
def reference(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float64).eval()


@pytest.fixture(scope="session")
def plugin_flags():
    return [flag for plugin in PLUGINS for flag in ("--plugin", plugin)]


@pytest.fixture(scope="session")
def server(model, plugin_flags, tmp_path_factory):
    """One real process, shared by every test that leaves it as it was."""
    catalog = tmp_path_factory.mktemp("catalogs") / "cities.csv"
    catalog.write_text("id,text\nQ90,Paris\nQ830149,Paris\nQ60,New York\n")
    flags = ["--dtype", "float64", "--cache-tokens", "8192", "--catalog", f"cities={catalog}"]
    flags += ["--stream-interval", "0"]
    with serve(model, *flags, *plugin_flags, env={"HORNBEAM_SERVED_MODEL_NAME": "tiny"}) as server:
        yield server


@pytest.fixture(scope="session")
def http(server):
    return server.http


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def generate(http):
    def generate(**body):
        response = http.post("/generate", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    return generate


@pytest.fixture
def start(model):
    """Serves with other settings from a thread, which spares a process's import of torch."""
    with ExitStack() as stack:

        def start(load=True, **settings):
            settings = {"model": model, "cache_tokens": 2048, "plugin": PLUGINS} | settings
            service = Service(Settings(**settings))
            if load:
                service.load()
            stack.callback(service.close)
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            web = uvicorn.Server(uvicorn.Config(create_app(service), log_config=None, ws="none"))
            thread = threading.Thread(target=asyncio.run, args=[web.serve([listener])])
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, web, "should_exit", True)
            wait_for(lambda: web.started)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            return service, stack.enter_context(httpx.Client(base_url=url, timeout=180))

        yield start


class Gate:
    """Holds the engine inside a step of the request that names `processor`."""

    def __init__(self, path):
        self.processor = {"name": "hold", "args": {"until": str(path)}}
        self.open = path.touch
        self.wait_until_held = lambda: wait_for(Path(f"{path}.held").exists)


@pytest.fixture
def gate(tmp_path, start):
    """Asks for `start` so as to open before that fixture waits for its engines."""
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()
