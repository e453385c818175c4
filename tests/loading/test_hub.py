"""Models from the hub, through the real client and a small hub of our own on the loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from nanoserve import LoRARequest
from nanoserve.refusals import BadInput, MissingFile
from tests import tiny

PROMPT, GREEDY = tiny.prompt(9), tiny.greedy(8)
OLD, NEW = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        route = self.path.partition("?")[0].strip("/").split("/")
        kind = "listing" if route[0] == "api" else "file"
        hub.requests.append(self.path)
        if hub.faults.get(kind) == "stalls":
            return hub.closing.wait()
        if kind in hub.faults:
            return self.reply(hub.faults[kind])
        revision = route[3] if kind == "file" else route[5] if len(route) > 4 else "main"
        commit = hub.branches.get(revision, revision)
        folder = hub.root / commit
        if kind == "listing":
            files = [{"rfilename": p.relative_to(folder).as_posix()} for p in folder.rglob("*.*")]
            listing = {"id": "some/model", "sha": hub.listed_commit or commit, "siblings": files}
            return self.reply(200, json.dumps(listing).encode())
        path = folder.joinpath(*route[4:])
        if not path.is_file():
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        data = path.read_bytes()
        self.reply(200, data, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    root = tmp_path_factory.mktemp("commits")
    for seed, commit in enumerate([OLD, NEW]):
        folder = tiny.save_model(root / commit, seed=seed, save={"max_shard_size": "200KB"})
        (folder / "special_tokens_map.json").write_text("{}")
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/rag.jinja").write_text("rag {{ messages[0].content }}")
        (folder / "checkpoint-500").mkdir()
        (folder / "checkpoint-500/model.safetensors").touch()
        (folder / "consolidated.safetensors").touch()
    return root


@pytest.fixture
def hub(commits, tmp_path, monkeypatch):
    """Under "listing" or "file", `faults` may have a status to answer with, or "stalls"."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.root = shutil.copytree(commits, tmp_path / "hub")
        hub.branches, hub.listed_commit = {"main": OLD, "next": NEW}, None
        hub.faults, hub.requests, hub.closing = {}, [], threading.Event()
        address = f"http://127.0.0.1:{hub.server_port}"
        constants = huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("nanoserve.loading.hub.PATIENCE", 2)
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.closing.set()
        hub.shutdown()


def start(**options):
    return tiny.engine("some/model", backend="torch", **options)


def test_a_reload_keeps_to_the_revision_that_the_engine_started_with(hub, tmp_path):
    llm = start()
    tiny.assert_matches(start(revision="next"), tiny.reference(hub.root / NEW), PROMPT)
    hub.branches["main"] = NEW
    hub.requests.clear()
    llm.sleep(2), llm.wake_up(), llm.reload_weights(), llm.get_default_sampling_params()
    tiny.assert_matches(llm, tiny.reference(hub.root / OLD), PROMPT)
    assert llm.engine.config.revision == OLD and not hub.requests
    assert start().engine.config.revision == NEW
    fetched = {path.name for path in (tmp_path / "cache").rglob("*")}
    assert not fetched & {"checkpoint-500", "consolidated.safetensors"}


def test_named_templates_are_fetched(hub):
    prompt = start().engine.render_chat([{"role": "user", "content": "Hi"}], chat_template="rag")
    assert prompt["prompt"] == "rag Hi"


@pytest.mark.parametrize(("branch", "commit"), [(None, OLD), ("next", NEW)])
def test_a_mirror_whose_list_is_ahead_of_its_files(hub, branch, commit):
    hub.listed_commit = "c" * 40
    assert start(revision=branch).engine.config.revision == commit


def test_a_cached_model_prints_nothing_and_asks_once(hub, capfd):
    start()
    capfd.readouterr(), hub.requests.clear()
    hub.faults = {"file": 503}
    start()
    assert capfd.readouterr() == ("", "") and len(hub.requests) == 1


@pytest.mark.parametrize("fault", [503, "stalls"])
def test_a_cache_that_lacks_an_optional_file_starts_while_the_hub_is_down(hub, tmp_path, fault):
    expected = tiny.samples(start(), "hello", GREEDY)
    (optional,) = (tmp_path / "cache").rglob("special_tokens_map.json")
    optional.unlink()
    hub.faults = {"listing": fault, "file": fault}
    assert tiny.samples(start(), "hello", GREEDY) == expected
    hub.faults = {}
    start()
    assert optional.exists()


@pytest.mark.parametrize("lacking", ["tokenizer_config.json", "tokenizer*.json"])
def test_a_cache_that_lacks_the_tokenizers_settings_is_not_taken_for_whole(hub, tmp_path, lacking):
    expected = tiny.samples(start(), "hello", GREEDY)
    for path in list((tmp_path / "cache").rglob(lacking)):
        path.unlink()
    hub.faults = {"listing": 503, "file": 503}
    with pytest.raises(BadInput, match="did not supply|no tokenizer.json"):
        start().generate("hello")
    hub.faults = {"listing": 503}
    assert tiny.samples(start(), "hello", GREEDY) == expected


@pytest.mark.parametrize("fault", [404, pytest.param("stalls", marks=pytest.mark.slow)])
def test_a_first_download_needs_no_list_of_files(hub, fault):
    hub.faults = {"listing": fault}
    expected = tiny.samples(tiny.engine(hub.root / OLD, backend="torch"), "hello", GREEDY)
    assert tiny.samples(start(), "hello", GREEDY) == expected


@pytest.mark.parametrize("status", [403, 503])
def test_a_model_that_is_gated_or_out_of_reach(hub, status):
    hub.faults = {"listing": status, "file": status}
    with pytest.raises(MissingFile, match=f"some/model.*hf auth login.*{status}"):
        start()


def test_a_repository_without_safetensors(hub):
    (hub.root / OLD / "model.safetensors.index.json").unlink()
    with pytest.raises(MissingFile, match="not .bin or GGUF"):
        start()


@pytest.mark.parametrize("has_config", [False, True])
def test_an_adapter_on_the_hub(hub, folder, adapters, has_config):
    shutil.rmtree(hub.root / OLD)
    shutil.copytree(adapters[0].lora_path, hub.root / OLD)
    if has_config:
        shutil.copy(folder / "config.json", hub.root / OLD)
    both = [LoRARequest("a", 1, "some/model"), adapters[0]]
    first, second = tiny.tokens(tiny.engine(folder, enable_lora=True), [PROMPT] * 2, GREEDY, both)
    assert first == second
    with pytest.raises(MissingFile, match=f"is an adapter.*{folder.name}.*--lora some/model"):
        start()


def test_a_relative_folder_is_found_again_after_a_cd(folder, solo, monkeypatch):
    monkeypatch.chdir(folder)
    llm = tiny.engine(".")
    monkeypatch.chdir(folder.parent)
    llm.reload_weights()
    assert tiny.tokens(llm, PROMPT, GREEDY) == [solo(PROMPT, GREEDY)]
