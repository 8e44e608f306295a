"""Converts an export to a GGUF file with llama.cpp's converter."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sft_app.config import Config
from sft_app.data.chat.serving import with_fixed_defaults
from sft_app.data.chat.tokenizer import read_tokenizer
from sft_app.errors import InputError, RunError
from sft_app.export.modelfile import modelfile
from sft_app.export.settings_files import without_storage_keys
from sft_app.hub.models import model_folder
from sft_app.notices import Notice

_CONVERTER = "convert_hf_to_gguf.py"
_HOW = (
    "Get it with `git clone https://github.com/ggml-org/llama.cpp` and `pip install 'sft-app[gguf]'`, "
    "and add export.llama_cpp=llama.cpp."
)


def find_converter(config: Config) -> Path:
    folder = config.export.llama_cpp
    path = Path(folder).expanduser() / _CONVERTER if folder else Path(shutil.which(_CONVERTER) or "")
    if not path.is_file():
        where = f"export.llama_cpp={folder} has none" if folder else "there is none on the PATH"
        raise InputError(f"export.gguf needs llama.cpp's {_CONVERTER}, and {where}. {_HOW}")
    return path


def try_converter(config: Config) -> None:
    """Runs the converter on the base model's config and tokenizer, to find out before training if it would fail."""
    if not config.export.gguf:
        return
    find_converter(config)
    with tempfile.TemporaryDirectory() as name:
        for path in model_folder(config.model).iterdir():
            is_code = path.suffix == ".py" and config.model.trust_remote_code
            if (path.suffix in (".json", ".txt", ".model", ".tiktoken") or is_code) and ".index." not in path.name:
                shutil.copyfile(path, Path(name, path.name))
        without_storage_keys(Path(name, "config.json"))
        if cause := _convert(config, Path(name), Path(name, "vocabulary.gguf"), "--vocab-only"):
            raise InputError(
                f"llama.cpp's converter fails on {config.model.name}: {cause}\nUpdate llama.cpp, install what it needs "
                "with `pip install 'sft-app[gguf]'`, or leave out export.gguf."
            )


def write_gguf(folder: Path, config: Config) -> list[Notice]:
    """Writes the GGUF file and Ollama's Modelfile into the export's `folder`."""
    if not config.export.gguf:
        return []
    file = folder / f"model-{config.export.gguf}.gguf"
    with _defaults_fixed(folder):
        cause = _convert(config, folder, file, "--outtype", config.export.gguf, f"--model-name={config.name}")
    if cause:
        file.unlink(missing_ok=True)
        raise RunError(f"llama.cpp's converter failed: {cause}")
    text, notices = modelfile(folder, file.name, read_tokenizer(folder, config.model))
    (folder / "Modelfile").write_text(text, encoding="utf-8")
    return [Notice("gguf", f"{file.name} is for llama.cpp, and Modelfile for `ollama create`."), *notices]


@contextmanager
def _defaults_fixed(folder: Path) -> Iterator[None]:
    templates = {path: path.read_bytes() for path in folder.rglob("*.jinja")}
    try:
        for path, content in templates.items():
            path.write_bytes(with_fixed_defaults(content.decode()).encode())
        yield
    finally:
        for path, content in templates.items():
            path.write_bytes(content)


def _convert(config: Config, folder: Path, file: Path, *arguments: str) -> str:
    """Runs the converter, and returns its error or "". It runs offline, since it trusts any tokenizer's code."""
    command = [sys.executable, str(find_converter(config)), str(folder.absolute()), f"--outfile={file}", *arguments]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    return (done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}") if done.returncode else ""
