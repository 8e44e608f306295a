"""What the fork server imports once, for all ranks."""

import importlib

for name in (
    "peft",
    "sft_app.audit.startup",
    "sft_app.commands.compose",
    "sft_app.report.observers",
    "sft_app.training.run",
    "tests.training.faults",
    "tests.training.support",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(name)
