"""Finds a model's or an adapter's files and reads them. Nothing in them is run or unpickled."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from nanoserve.options.engine_config import EngineConfig
from nanoserve.refusals import BadValue, MissingFile, refusing

PATIENCE = 10  # seconds, for the hub's list of files


def locate(
    name: str | os.PathLike, files: Sequence[str], revision: str | None = None, any_of: bool = False
) -> Path:
    """The folder of that name, or else the hub's repository, with those of `files` that it has.

    With `any_of`, the hub is not asked if one of them is in the cache.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise BadValue(f"{name} is a folder, and only a hub name has a revision. Drop it.")
        return path
    if path.exists() or path.is_absolute() or str(name).startswith("."):
        raise MissingFile(f"{name} is not a folder. Give a folder or a hub name.")
    try:
        return _download(str(name), files, revision, any_of)
    except Exception as error:  # the hub's errors share no base class
        first_line = str(error).strip().partition("\n")[0]
        raise MissingFile(
            f"{str(name)!r} is not a folder, and the Hugging Face hub did not supply it. Check the "
            "name, any revision and the network; for a gated model, accept its terms and run "
            f"`hf auth login`. ({type(error).__name__}: {first_line})"
        ) from error


def _download(name: str, files: Sequence[str], revision: str | None, any_of: bool) -> Path:
    """The cache has a folder for each commit. A file that is asked for by commit, and that is
    there, needs no network."""
    import huggingface_hub as hub  # slow to import, and a folder needs none of it

    paths = [hub.try_to_load_from_cache(name, file, revision=revision) for file in files]
    cached = next((Path(path).parent for path in paths if isinstance(path, str)), None)
    if cached and any_of:
        return cached
    try:
        info: Any = hub.model_info(name, revision=revision, timeout=PATIENCE)
        listed = [entry.rfilename for entry in info.siblings]
        if cached and cached.name == info.sha:
            revision = info.sha
    except Exception:
        if cached and (cached / "tokenizer_config.json").exists():  # which is fetched last
            return cached
        try:
            names = [file for file in files if "*" not in file]
            listed = [file for file in names if hub.file_exists(name, file, revision=revision)]
        except Exception:
            if cached and not (cached / "tokenizer.json").exists():  # it may well have no tokenizer
                return cached
            raise
    wanted = [file for pattern in files for file in listed if fnmatch(file, pattern)]
    # The first file settles the commit, since a mirror's list may name one that it lacks.
    first, *others = wanted or ["config.json"]
    folder = Path(hub.hf_hub_download(name, first, revision=revision)).parent
    for file in others:
        hub.hf_hub_download(name, file, revision=folder.name)
    return folder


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
    with refusing((ValueError, AttributeError, OSError), f"{path} cannot be read. Mend it."):
        return dict(json.loads(path.read_bytes()).items())  # from bytes, any BOM is understood
