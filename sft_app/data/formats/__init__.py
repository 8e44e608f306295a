"""The makers' formats. Each module here that has a `FORMAT` is found, so a new one needs no other change."""

import importlib
import pkgutil

from sft_app.data.formats.interface import Format, plain_key

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
FORMATS: list[Format] = [module.FORMAT for module in _MODULES if hasattr(module, "FORMAT")]

ROLES = {name: role for own in FORMATS for name, role in own.roles.items()}
ITEMS = {plain_key(name): item for own in FORMATS for name, item in own.items.items()}
PARTS = {plain_key(name): read for own in FORMATS for name, read in own.parts.items()}
COLUMNS = frozenset(name for own in FORMATS for name in own.columns)
HARMLESS = frozenset(plain_key(name) for own in FORMATS for name in own.harmless)
