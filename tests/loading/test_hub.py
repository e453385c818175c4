"""Models from the hub, against a stand-in that keeps its commits in folders."""

import shutil
import socket
from fnmatch import fnmatch

import huggingface_hub
import pytest

from nanoserve.loading.hub import _hub_status
from tests import tiny

PROMPT, GREEDY = tiny.prompt(9), tiny.greedy(8)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Maps branches to commits. Files are fetched into the cache only when they are asked for."""
    branches = {"main": "aaa", "next": "bbb"}
    for seed, commit in enumerate(branches.values()):
        (repository := tmp_path / "hub" / commit).mkdir(parents=True)
        tiny.save_model(repository, seed=seed, save={"max_shard_size": "200KB"})
        (repository / "checkpoint-500").mkdir()
        (repository / "checkpoint-500/model.safetensors").touch()
        (repository / "consolidated.safetensors").touch()

    def snapshot_download(name, revision, allow_patterns, **options):
        commit = branches.get(revision or "main", revision)
        for path in (tmp_path / "hub" / commit).rglob("*.*"):
            file = path.relative_to(tmp_path / "hub" / commit)
            if any(fnmatch(file.as_posix(), pattern) for pattern in allow_patterns):
                (tmp_path / "cache" / commit / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, tmp_path / "cache" / commit / file)
        return tmp_path / "cache" / commit

    def hf_hub_download(name, file, revision):
        return snapshot_download(name, revision, allow_patterns=[file]) / file

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", hf_hub_download)
    monkeypatch.setattr("huggingface_hub.model_info", lambda name, timeout: True)
    _hub_status.cache_clear()  # it keeps what another test's hub said for up to a minute
    yield branches
    _hub_status.cache_clear()


def test_a_reload_keeps_to_the_revision_that_the_engine_started_with(hub, tmp_path):
    llm = tiny.engine("some/model")
    tiny.assert_matches(
        tiny.engine("some/model", revision="next"), tiny.reference(tmp_path / "hub/bbb"), PROMPT
    )
    hub["main"] = "bbb"
    llm.sleep(2), llm.wake_up(), llm.reload_weights()
    tiny.assert_matches(llm, tiny.reference(tmp_path / "hub/aaa"), PROMPT)
    assert llm.engine.config.revision == "aaa"  # which is what the other ranks are sent
    fetched = {path.name for path in (tmp_path / "cache").rglob("*")}
    assert not fetched & {"checkpoint-500", "consolidated.safetensors"}


@pytest.mark.parametrize(("branch", "commit"), [(None, "aaa"), ("main", "aaa"), ("next", "bbb")])
def test_a_mirror_whose_index_is_ahead_of_its_files(hub, monkeypatch, branch, commit):
    """snapshot_download looks a branch up in the index, and hf_hub_download does not."""
    download = huggingface_hub.snapshot_download

    def only_by_commit(name, revision, **options):
        if revision not in hub.values():
            raise ConnectionError("404: the index names a commit that has not arrived")
        return download(name, revision, **options)

    monkeypatch.setattr("huggingface_hub.snapshot_download", only_by_commit)
    assert tiny.engine("some/model", revision=branch).engine.config.revision == commit


def test_a_relative_folder_is_found_again_after_a_cd(folder, solo, monkeypatch):
    monkeypatch.chdir(folder)
    llm = tiny.engine(".")
    monkeypatch.chdir(folder.parent)
    llm.reload_weights()
    assert tiny.tokens(llm, PROMPT, GREEDY) == [solo(PROMPT, GREEDY)]


@pytest.mark.slow
def test_a_cached_model_starts_though_the_hub_never_answers(folder, tmp_path):
    """The hub is a socket of our own, which accepts connections and says nothing."""
    repository, commit = tmp_path / "models--some--model", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    program = """
from nanoserve.loading import hub
from tests import tiny
hub.PATIENCE = 0.3
print(tiny.engine("some/model", backend="torch").engine.config.revision)
try:
    tiny.engine("not/cached")
except FileNotFoundError as error:
    print(error)
"""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        env = tiny.environment(HF_ENDPOINT=address, HF_HUB_CACHE=str(tmp_path), NO_PROXY="*")
        revision, error = tiny.python("-c", program, env=env, timeout=90).stdout.splitlines()
    assert revision == commit and "silent" in error
