"""A run's identity (the model, data and plan that a resume has to match), and the config that is saved with the run."""

import copy
import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from sft_app.config import Config
from sft_app.config.data import ReadingConfig
from sft_app.config.model import ModelConfig
from sft_app.data.prepare import PreparedData
from sft_app.data.sources.files import VALIDATION_SOURCE
from sft_app.errors import InputError
from sft_app.hub.models import fetch_model
from sft_app.model.losses.objective import build_objective
from sft_app.model.losses.per_token import TokenLoss, losses_and_gradient
from sft_app.model.weights.teacher import naming_the_teacher
from sft_app.packing.plan import Plan
from sft_app.redaction import masked_values
from sft_app.storage.urls import is_url, location, spelled

_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
_PROBES, _PROBE_BYTES = 256, 4096
# The keys after the first two are in an identity only when they are set.
MODEL_KEYS = (
    *("model", "lora", "model.quantize", "model.freeze", "model.config", "lora.options", "model.adapter"),
    *("model.train_vision", "model.processor_args"),
)
LOSS_CURVE = "what the loss function computes (a checksum)"
# The values to assume for a checkpoint that was saved before these settings existed.
SETTINGS_BEFORE_THEY_EXISTED: dict[str, Any] = {
    "optimizer._target_": "torch.optim.AdamW",
    "optimizer.arguments": {},
    "scheduler.warmup_ratio": None,
    "scheduler._target_": None,
    "scheduler.arguments": {},
    "EMA decay": None,
    "loss": "cross-entropy",
    "distill": None,
    "model.float8": False,
}


def model_identity(config: Config) -> dict[str, str]:
    lora = config.lora
    adapter = f"rank {lora.rank}, alpha {lora.alpha}, targets {sorted(lora.target_modules or ['all'])}"
    start = config.model.adapter and _hash_weights(Path(config.model.adapter).expanduser())
    model = config.model
    values = model.quantize, sorted(model.freeze), model.config, lora.enabled and lora.options, start
    optional = zip(MODEL_KEYS[2:], (*values, model.train_vision, model.processor_args), strict=True)
    changes = {key: json.dumps(value, sort_keys=True) for key, value in optional if value}
    return {"model": _model_fingerprint(model), "lora": adapter if lora.enabled else "none"} | changes


def data_identity(data: PreparedData, plan: Plan) -> dict[str, str]:
    # The plan is made from the lengths, which a library's upgrade could change while every input stays the same.
    return data.identity | plan.identity | {"sample lengths": data.task.lengths_hash}


def run_identity(config: Config, data: PreparedData, plan: Plan) -> dict[str, str]:
    return model_identity(config) | data_identity(data, plan)


def require_identity(where: object, saved: Mapping[str, str], now: Mapping[str, str], fix: str) -> None:
    if listing := "".join(f"\n  {line}" for line in differences(saved, now)):
        raise InputError(f"{where} belongs to a run with another model, data or plan:{listing}\n{fix}")


def differences(saved: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [
        f"{name}: was {_short(saved.get(name))}, is now {_short(now.get(name))}"
        for name in sorted(saved.keys() | now.keys())
        if saved.get(name) != now.get(name)
    ]


def changeable_settings(config: Config, plan: Plan) -> dict[str, Any]:
    """The settings that affect training, and that a resume may still change."""
    is_plain = config.loss.get("_target_") in (None, "sft_app.model.losses.cross_entropy")
    loss_setting = "cross-entropy" if is_plain else config.loss
    token_loss = getattr(build_objective(config.loss), "token_loss", None)
    sections = {"optimizer": asdict(config.optimizer), "scheduler": asdict(config.scheduler)}
    settings = {f"{section}.{key}": value for section, values in sections.items() for key, value in values.items()} | {
        "data.exclude": sorted(config.data.exclude),
        "model.dropout": config.model.dropout,
        "model.float8": config.model.float8,
        "lora.dropout": config.lora.dropout,
        "loss": loss_setting,
        "distill": _distillation(config),
        "total steps": plan.total_steps,
    }
    return dict(masked_values(settings)) | ({LOSS_CURVE: _loss_curve(token_loss)} if token_loss else {})


def _distillation(config: Config) -> str | None:
    if (teacher := config.teacher) is None:
        return None
    options, stored = config.distill, " in 4 bits" * bool(teacher.quantize)
    return f"{_short(_model_fingerprint(teacher))}{stored}, weight {options.weight}, temperature {options.temperature}"


def _loss_curve(token_loss: TokenLoss) -> str:
    """A checksum of the loss function's values and gradients. Its source would miss changes in code that it calls."""
    values = torch.cat(losses_and_gradient(token_loss, -torch.logspace(-3, 1.3, 64))).double()
    weights = torch.linspace(1, 2, len(values), dtype=torch.float64)
    return f"{float((values * weights).abs().sum()):.5g}"


def with_pinned_revisions(config: Config, saved: Mapping[str, Any] | None) -> Config:
    """Pins the model and the data sets to the Hub commits that the run began with."""
    config = copy.deepcopy(config)
    model, data = ((saved or {}).get(section) or {} for section in ("model", "data"))
    if model.get("name") == config.model.name:
        config.model.revision = config.model.revision or model.get("revision")
    for source in _sources(config):
        for before in (data, *data.get("sources", {}).values(), *data.get("val_sets", {}).values()):
            if source.path and before.get("path") == source.path:
                source.revision = source.revision or before.get("revision")
    if config.data.val_path and data.get("val_path") == config.data.val_path:
        config.data.val_revision = config.data.val_revision or data.get("val_revision")
    config.model.revision = fetch_model(config.model)
    if (distill := (saved or {}).get("distill") or {}).get("teacher") == config.distill.teacher:
        config.distill.revision = config.distill.revision or distill.get("revision")
    if config.teacher:
        with naming_the_teacher():
            config.distill.revision = fetch_model(config.teacher)
    return config


def portable(config: Config, data: PreparedData) -> Config:
    """The config to save with the run. Its paths are absolute and its revisions pinned, so it can be used anywhere."""
    config = copy.deepcopy(config)
    config.run_dir = config.run_dir if is_url(config.run_dir) else str(Path(config.run_dir).absolute())
    config.model.name = _absolute(config.model.name) or config.model.name
    config.model.chat_template = _absolute(config.model.chat_template)
    config.export.llama_cpp = _absolute(config.export.llama_cpp)
    config.distill.teacher = _absolute(config.distill.teacher)
    config.trainer.stop_at_step = None  # it belongs to one command
    config.retain.path = _absolute(config.retain.path)
    config.model.adapter = _absolute(config.model.adapter)
    config.export.path = config.export.path and spelled(location(config.export.path).resolve())
    config.checkpoint.resume_from = _absolute(config.checkpoint.resume_from)
    config.data.cache_dir, config.data.val_path = _absolute(config.data.cache_dir), _absolute(config.data.val_path)
    config.data.decontaminate = [_absolute(path) or path for path in config.data.decontaminate]
    for source in _sources(config):
        source.path, source.system = _absolute(source.path), _absolute(source.system)
        source.image_root = _absolute(source.image_root)
    for name, source in sources_in_use(config).items():
        source.revision = data.revisions.get(name, source.revision)
    # A validation split of the only training data set uses that data set's revision.
    follows = [source.path for source in sources_in_use(config).values()] == [config.data.val_path]
    if config.data.val_path and (config.data.val_revision or not follows):
        config.data.val_revision = data.revisions.get(VALIDATION_SOURCE)
    return config


def sources_in_use(config: Config) -> Mapping[str, ReadingConfig]:
    return {"data": config.data} if config.data.has_default_source else config.data.sources


def _sources(config: Config) -> list[ReadingConfig]:
    return [config.data, *config.data.sources.values(), *config.data.val_sets.values()]


def _absolute(value: str | None) -> str | None:
    """Makes a local path or glob absolute. Hub ids, bundled names and plain text are returned unchanged."""
    if not value or is_url(value):
        return value
    try:
        path = Path(value).expanduser()
        if path.exists() or (not path.is_absolute() and any(Path().glob(value))):
            return str(path.absolute())
    except (OSError, ValueError, RuntimeError):
        pass
    return value


def _model_fingerprint(model: ModelConfig) -> str:
    folder = Path(model.name).expanduser()
    if not folder.is_dir():
        return f"{model.name}@{model.revision}"
    settings = json.dumps(json.loads((folder / "config.json").read_bytes()), sort_keys=True)
    return _hash_weights(folder, prefix=settings.encode())


def _hash_weights(folder: Path, prefix: bytes = b"") -> str:
    """Hashes evenly spaced blocks. Reading a whole model would take minutes, and training changes every matrix."""
    digest = hashlib.sha256(prefix)
    for path in sorted(path for pattern in _WEIGHT_FILES for path in folder.glob(pattern)):
        size = path.stat().st_size
        digest.update(str(size).encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _PROBES, _PROBE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_PROBE_BYTES))
    return digest.hexdigest()


def _short(value: str | None) -> str:
    if value is None:
        return "absent"
    is_hash = len(value) >= 16 and all(character in "0123456789abcdef" for character in value)
    return value[:12] if is_hash else value
