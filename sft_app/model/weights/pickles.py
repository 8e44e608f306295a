"""Says why pickled weights cannot be read. Only tensors are ever unpickled, since anything else can run code."""

import re
from pathlib import Path

import torch

from sft_app.errors import InputError


def require_plain_pickles(folder: Path, pattern: str, preferred: str) -> None:
    """The files that match `pattern` are not read where the folder has `preferred`, whole or in shards."""
    if any(folder.glob(f"{preferred}*")):
        return
    for path in sorted(folder.glob(pattern)):
        try:
            content = torch.load(path, map_location="meta", weights_only=True)
        except Exception as error:  # a damaged pickle fails in any way
            if found := re.search(r"GLOBAL (\S+)", str(error)):
                raise InputError(
                    f"{path} is a pickle that holds {found[1]} beside its tensors, and loading that could run code. "
                    f"Use a copy of these weights as {preferred}."
                ) from error
            raise InputError(f"{path} is damaged, or is no file of weights. Fetch it again.") from error
        if not isinstance(content, dict):
            raise InputError(f"{path} holds no named tensors. Use a copy of these weights as {preferred}.")
