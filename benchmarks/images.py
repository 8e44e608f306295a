"""Samples per second on images, for this trainer and TRL's SFTTrainer, taking turns.

    python -m benchmarks.images DIGITS/one.jsonl [overrides] --trl 1-sdpa 4-sdpa 4-eager

Rows have an image, a question and an answer, as benchmarks/digits.py writes them. A setting of TRL is its rows in a
batch and its attention. Both trainers get the same processor, precision, step size and optimizer, and a frozen tower.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch

from benchmarks.contenders import DEVICE, mark_step
from benchmarks.throughput import CONTENDER, race, rate
from sft_app.config.compose import compose_config
from sft_app.model.precision import resolve_precision


def run_trl(setting: str, steps: str, *overrides: str) -> None:
    from datasets import Dataset, Image, List
    from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    config, (rows, attention) = compose_config(overrides), setting.split("-")
    path, samples = Path(config.data.path), config.batch.samples_per_step
    chats = [
        {
            "images": [str(path.parent / row["image"])],
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in map(json.loads, path.read_text().splitlines())
    ]
    model = AutoModelForImageTextToText.from_pretrained(
        config.model.name, dtype=torch.float32, attn_implementation=attention
    )
    text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    for weight in model.parameters():
        weight.requires_grad_(weight in text or config.model.train_vision)
    arguments = SFTConfig(
        output_dir=f"{config.run_dir}-trl-{setting}",
        max_steps=int(steps),
        per_device_train_batch_size=int(rows),
        gradient_accumulation_steps=samples // int(rows),
        max_length=None,
        bf16=config.trainer.precision == "bf16-mixed",
        use_cpu=DEVICE.type == "cpu",
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )

    class Marker(TrainerCallback):
        def on_step_end(self, *_, **__):
            mark_step(samples=samples // int(rows) * int(rows))

    processor = AutoProcessor.from_pretrained(config.model.name, **config.model.processor_args)
    dataset = Dataset.from_list(chats).cast_column("images", List(Image()))
    SFTTrainer(model, arguments, train_dataset=dataset, processing_class=processor, callbacks=[Marker()]).train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("overrides", nargs="*", default=[], help="for both trainers")
    parser.add_argument("--steps", type=int, default=4, help="the first is left out")
    parser.add_argument("--samples", type=int, default=16, help="in a step")
    parser.add_argument("--trl", nargs="*", default=["4-sdpa"], metavar="SETTING")
    args = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        words = ["model.name=HuggingFaceTB/SmolVLM-256M-Instruct", f"data.path={args.rows}", "data.val_fraction=0"]
        words += [f"batch.samples_per_step={args.samples}", f"run_dir={scratch}/run", "trainer.devices=1"]
        words += [f"trainer.precision={resolve_precision('auto', DEVICE.type)}", *args.overrides]
        commands = {f"TRL {name}": ["benchmarks.images", "trl", name, str(args.steps), *words] for name in args.trl}
        commands["sft_app"] = [CONTENDER, "sft_app", *words, f"trainer.max_steps={args.steps + 1}"]
        results = race(commands, Path(scratch), beside={})
    for name, marks in results.items():
        rates, peak = [rate([mark], "samples") for mark in marks], max(mark["peak_gib"] for mark in marks)
        print(f"{name}: {rate(marks, 'samples'):.3f} samples/s ({min(rates):.3f}–{max(rates):.3f}), {peak:.1f} GiB")
    ours = results.pop("sft_app")
    if results:
        print(f"Speed-up: {rate(ours, 'samples') / max(rate(marks, 'samples') for marks in results.values()):.2f}×")
    waited = max(mark["waited"] for mark in ours) / median(mark["seconds"] for mark in ours)
    print(f"Waiting for data: {waited:.3%} of a step")


if __name__ == "__main__":
    run_trl(*sys.argv[2:]) if sys.argv[1:2] == ["trl"] else main()
