"""The range that `profile` forecasts, beside speeds that other trainers have published.

python -m benchmarks.forecast
"""

import tempfile
from typing import NamedTuple

import torch
from transformers import AutoConfig

from benchmarks.simulated_cuda.shapes import SHAPES
from sft_app.autotune.job import Workload
from sft_app.autotune.search import choose_settings
from sft_app.config.compose import compose_config
from sft_app.model.weights.trainable import Vocabulary, trainable_model
from sft_app.profiling.forecast import estimated_job, forecast

_STEPS = 1000


class Published(NamedTuple):
    name: str
    shape: str
    gpu: str
    cards: int
    length: int
    samples_per_card: int  # in a step
    tokens_per_s: int  # of each card
    words: str


_TITAN = "trainer=fsdp model.compile=true"
RUNS = (
    Published("Llama-3.1-8B (torchtitan)", "llama8b", "H100", 8, 8192, 2, 6667, _TITAN),
    Published("Llama-3.1-8B (torchtitan)", "llama8b", "H100", 128, 8192, 2, 6514, _TITAN),
    Published("Llama-3-8B (torchtitan)", "llama8b", "A100", 64, 8192, 1, 2973, "trainer=fsdp model.compile=false"),
    Published(
        "Llama-3-70B (torchtitan)",
        "llama70b",
        "A100",
        64,
        8192,
        1,
        323,
        "trainer=fsdp model.compile=false model.gradient_checkpointing=true",
    ),
    Published("Llama-2-7B (fms-fsdp)", "llama7b", "A100", 128, 4096, 2, 3760, "trainer=hsdp model.compile=false"),
    Published("gpt-oss-20b (NeMo Automodel)", "gptoss20b", "H100", 8, 4096, 32, 13058, "trainer=fsdp"),
)


def forecast_speeds(run: Published) -> tuple[float, float]:
    """The lowest and the highest tokens per second for each card. As in pre-training, every token is a target."""
    per_node, tokens = min(run.cards, 8), run.cards * run.samples_per_card * run.length
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(**SHAPES[run.shape]).save_pretrained(folder)
        words = [f"model.name={folder}", f"profile.gpu={run.gpu}", f"data.max_length={run.length}", *run.words.split()]
        config = compose_config([*words, f"trainer.devices={per_node}", f"trainer.num_nodes={run.cards // per_node}"])
        model = trainable_model(config, Vocabulary(), torch.float32, empty=True)
    job = estimated_job(config, model, Workload(_STEPS, tokens, run.length, 1.0, run.length / 2))
    hours = forecast(job, choose_settings(job), computed_tokens=_STEPS * tokens).hours
    assert hours, f"{run.name} does not fit"
    return _STEPS * tokens / run.cards / 3600 / hours[1], _STEPS * tokens / run.cards / 3600 / hours[0]


def main() -> None:
    for run in RUNS:
        low, high = forecast_speeds(run)
        print(f"| {run.name} | {run.cards} × {run.gpu} | {run.tokens_per_s:,} | {low:,.0f} to {high:,.0f} |")


if __name__ == "__main__":
    main()
