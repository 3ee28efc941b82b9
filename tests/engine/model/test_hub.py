"""Models by Hub name, from a Hub that lives in this process and sometimes fails."""

import json
import re
import shutil
from hashlib import sha1
from pathlib import Path

import httpx2
import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import _http

from hornbeam.engine.errors import LoadError
from hornbeam.engine.model.checkpoint import Checkpoint
from tests.engine.model.test_lora import assert_merges_to, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


class Hub:
    def __init__(self):
        self.folders = {}  # by repository, and by revision or commit
        self.failures = {}  # a status, by file

    def add(self, name, folder, revision="main"):
        for key in revision, _commit(folder):
            self.folders[name, key] = Path(folder)

    def answer(self, request):
        found = re.fullmatch(r"/(.+)/resolve/([^/]+)/(.+)", request.url.path)
        if not found:
            return httpx2.Response(404, headers={"X-Error-Code": "EntryNotFound"})
        name, revision, file = found.groups()
        if status := self.failures.get(file):
            return httpx2.Response(status)
        folder = self.folders[name, revision]
        headers = {"X-Repo-Commit": _commit(folder)}
        if not (folder / file).is_file():
            return httpx2.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        content = (folder / file).read_bytes()
        headers["ETag"] = sha1(content).hexdigest()
        return httpx2.Response(200, headers=headers, content=content)


def _commit(folder):
    return sha1(str(folder).encode()).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
    transport = httpx2.MockTransport(hub.answer)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=transport))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


def read(name):
    return Checkpoint.find(name, None).read(torch.float32)


@pytest.mark.parametrize(
    ("file", "status"),
    [
        ("adapter_config.json", 503),
        ("adapter_config.json", 429),
        ("generation_config.json", 503),
        ("chat_template.jinja", 429),
        ("tokenizer.json", 503),
        ("tokenizer_config.json", 503),
    ],
)
def test_a_file_that_the_hub_fails_to_give_stops_start_up(hub, tiny, tmp_path, file, status):
    folder = shutil.copytree(tiny(), tmp_path / "tuned")
    trained = train(tiny(), folder)
    hub.add("team/tuned", folder)
    hub.failures[file] = status
    with pytest.raises(LoadError, match=f"(?s)did not give {file} of team/tuned.*{status}"):
        read("team/tuned")
    hub.failures.clear()
    assert assert_merges_to(trained, "team/tuned").chat_template


def test_a_bare_404_of_a_mirror_means_that_there_is_no_such_file(hub, tiny):
    hub.add("team/base", tiny())
    hub.failures["adapter_config.json"] = 404
    assert Checkpoint.find("team/base", None).adapter is None


def test_a_model_that_has_loaded_once_loads_while_the_hub_is_down(hub, tiny):
    hub.add("team/base", tiny())
    network, tokenizer = read("team/base")
    huggingface_hub.set_client_factory(
        lambda: httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(503)))
    )
    again, same_tokenizer = read("team/base")
    torch.testing.assert_close(again.state_dict(), network.state_dict())
    assert same_tokenizer.chat_template == tokenizer.chat_template


def test_an_adapter_is_merged_into_the_revision_that_it_pins(hub, tiny, tmp_path):
    hub.add("team/base", tiny(seed=1))
    hub.add("team/base", tiny(), "v1")
    trained, file = train(tiny(), tmp_path), tmp_path / "adapter_config.json"
    pinned = {"base_model_name_or_path": "team/base", "revision": "v1"}
    file.write_text(json.dumps(json.loads(file.read_text()) | pinned))
    assert_merges_to(trained, tmp_path)
    assert_merges_to(trained, "team/base", tmp_path)
