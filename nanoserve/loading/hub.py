"""Finds a model's or an adapter's files and reads them. Nothing in them is run or unpickled."""

import json
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partialmethod
from pathlib import Path
from typing import Any, Literal

from nanoserve.options.engine_config import EngineConfig
from nanoserve.refusals import BadValue, MissingFile

PATIENCE = 10  # seconds
COMMIT = re.compile("[0-9a-f]{40}")


def locate(name: str | os.PathLike, patterns: Sequence[str], revision: str | None = None) -> Path:
    """The folder of that name, or else the hub's repository, with the matching files fetched.

    Unless `revision` is a commit, the first pattern names a small file, such as the config.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise BadValue(f"{name} is a folder, and only a hub name has a revision. Drop it.")
        return path
    if path.exists() or path.is_absolute() or str(name).startswith("."):
        raise MissingFile(f"{name} is not a folder. Give a folder or a hub name.")
    from huggingface_hub import snapshot_download, utils  # slow to import; a folder needs none

    class LateBar(utils.tqdm):  # a cached model shows no progress bar
        __init__ = partialmethod(utils.tqdm.__init__, delay=1)  # type: ignore

    status = _hub_status(str(name), minute=int(time.monotonic() / 60))
    if status == "answers" and not COMMIT.fullmatch(revision or ""):
        revision = _served_commit(str(name), patterns[0], revision)
    options = {"revision": revision, "allow_patterns": list(patterns), "tqdm_class": LateBar}
    # The library falls back on its cache if the hub refuses, but waits for ever if it is silent.
    is_silent = status == "silent"
    try:
        folder = snapshot_download(str(name), local_files_only=is_silent, **options)
    except Exception as error:  # the hub's errors share no base class
        first_line = str(error).strip().partition("\n")[0]
        cause = "It is silent." if is_silent else f"{type(error).__name__}: {first_line}"
        raise MissingFile(
            f"{str(name)!r} is not a folder, and the Hugging Face hub did not supply it. Check the "
            "name, any revision and the network; for a gated model, accept its terms and run "
            f"`hf auth login`. ({cause})"
        ) from error
    return Path(folder)


@lru_cache(8)
def _hub_status(name: str, minute: int) -> Literal["answers", "refuses", "silent"]:
    """A start looks for files several times, so `minute` has the answer kept for a while."""
    from huggingface_hub import model_info

    start = time.monotonic()
    with suppress(Exception):
        model_info(name, timeout=PATIENCE)
        return "answers"
    return "silent" if time.monotonic() - start >= PATIENCE else "refuses"


def _served_commit(name: str, file: str, branch: str | None) -> str | None:
    """The commit that this file comes from. A mirror's index may name one that it lacks."""
    from huggingface_hub import hf_hub_download

    with suppress(Exception):  # the download that follows reports what is wrong
        return Path(hf_hub_download(name, file, revision=branch)).parent.name
    return branch


def pinned(config: EngineConfig, folder: Path) -> EngineConfig:
    """Options that find these same files again, after a `cd` or after the hub's next commit."""
    if Path(config.model).expanduser().is_dir():
        return replace(config, model=str(folder.absolute()))
    return replace(config, revision=folder.name)  # the hub's cache names a folder by its commit


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not path.is_file():
        if required:
            raise MissingFile(f"{path} is missing. Give a folder in Hugging Face's format.")
        return {}
    try:
        return dict(json.loads(path.read_bytes()).items())  # from bytes, any BOM is understood
    except (ValueError, AttributeError) as error:
        raise BadValue(f"{path} is not a JSON object ({error}). Mend or replace it.") from None
