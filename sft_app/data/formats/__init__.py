"""The chat formats of providers. Each module here that has a `FORMAT` is found and used automatically."""

import importlib
import pkgutil

from sft_app.data.formats.interface import Format, plain_key

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
FORMATS: list[Format] = [module.FORMAT for module in _MODULES if hasattr(module, "FORMAT")]

ROLES = {name: role for spec in FORMATS for name, role in spec.roles.items()}
ITEMS = {plain_key(name): item for spec in FORMATS for name, item in spec.items.items()}
PARTS = {plain_key(name): read for spec in FORMATS for name, read in spec.parts.items()}
COLUMNS = frozenset(name for spec in FORMATS for name in spec.columns)
HARMLESS = frozenset(plain_key(name) for spec in FORMATS for name in spec.harmless)
