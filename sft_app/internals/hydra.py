"""The private names of Hydra and OmegaConf."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
import omegaconf.grammar_visitor
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf

from sft_app.internals import private

_REPOSITORY = private("hydra-core", hydra, "_internal.config_repository.CachingConfigRepository")
_APPLY = private("hydra-core", hydra, "_internal.config_loader_impl.ConfigLoaderImpl._apply_overrides_to_config")
_VISITOR = private("omegaconf", omegaconf, "grammar_visitor.GrammarVisitor")
private("hydra-core", _REPOSITORY, "load_config")
private("omegaconf", _VISITOR, "visitInterpolation")
private("hydra-core", Singleton, "_instances")

Wrapper = Callable[..., Any]  # takes the original function, and then that function's arguments


def apply_overrides(overrides: Sequence[Override], config: DictConfig) -> None:
    """Sets, adds and deletes values, as the last stage of `hydra.compose` does. No override may choose a group."""
    _APPLY(list(overrides), config)


@contextmanager
def isolated_hydra(folder: Path) -> Iterator[None]:
    """Initializes Hydra on `folder`, and restores its singletons afterwards: the caller may use Hydra too."""
    kinds: tuple[type, ...] = (GlobalHydra, VersionBase, JobRuntime)
    callers = {kind: Singleton._instances.pop(kind) for kind in kinds if kind in Singleton._instances}
    try:
        with hydra.initialize_config_dir(str(folder), version_base="1.3"):
            yield
    finally:
        for kind in kinds:
            Singleton._instances.pop(kind, None)
        Singleton._instances.update(callers)


@contextmanager
def intercepted(*, read_file: Wrapper, include: Wrapper, interpolate: Wrapper) -> Iterator[None]:
    """Routes each read of a YAML file, each use of a config file and each interpolation through a wrapper."""
    with (
        _wrapped(OmegaConf, "load", read_file),
        _wrapped(_REPOSITORY, "load_config", include),
        _wrapped(_VISITOR, "visitInterpolation", interpolate),
    ):
        yield


@contextmanager
def _wrapped(owner: type, name: str, wrapper: Wrapper) -> Iterator[None]:
    declared, original = vars(owner)[name], getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: wrapper(original, *arguments, **options))
    try:
        yield
    finally:
        setattr(owner, name, declared)
