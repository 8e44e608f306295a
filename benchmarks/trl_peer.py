"""TRL's SFTTrainer, as a process for benchmarks/throughput.py to time.

It gets the whole data set, and groups or packs all of it. Only then is a sample of its own batches taken for timing.
"""

import json
import random
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.contenders import DEVICE, mark_step

# A layout, the rows in a batch, the attention, and whether Liger's kernels are on.
SETTING = re.compile(r"(unbatched|padded|grouped|packed)(\d*)-(\w+)(\+liger)?")


def typical_batches(order: Sequence[int], lengths: Sequence[int], rows: int, count: int) -> list[list[int]]:
    """Of the batches that `order` makes, `count` whose padded sizes are spread as those of all are."""
    batches = [list(order[start : start + rows]) for start in range(0, len(order) - rows + 1, rows)]
    batches.sort(key=lambda batch: max(lengths[row] for row in batch))
    chosen = [batches[int((number + 0.5) * len(batches) / count)] for number in range(count)]
    random.Random(0).shuffle(chosen)
    return chosen


def run(job_file: str, setting: str) -> None:
    from datasets import load_from_disk
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    job = json.loads(Path(job_file).read_text())
    layout, rows_per_batch, attention, liger = SETTING.fullmatch(setting).groups()
    rows = int(rows_per_batch or 1)
    row_tokens = job["max_length"] if layout == "packed" else job["mean_length"]
    accumulation = max(1, round(job["tokens_per_step"] / row_tokens / rows))
    arguments = SFTConfig(
        output_dir=str(Path(job_file).with_name(setting)),
        num_train_epochs=1,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=accumulation,
        train_sampling_strategy="group_by_length" if layout == "grouped" else "random",
        packing=layout == "packed",  # which also makes it padding-free
        use_liger_kernel=bool(liger),
        max_length=job["max_length"],
        bf16=job["precision"] == "bf16-mixed",
        fp16=job["precision"] == "16-mixed",
        use_cpu=DEVICE.type == "cpu",
        gradient_checkpointing=job["gradient_checkpointing"],
        optim="adamw_torch_fused",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    counts = []

    class Sampled(SFTTrainer):
        def _get_train_sampler(self, dataset=None):
            order = [int(row) for row in super()._get_train_sampler(dataset)]
            lengths = [len(ids) for ids in self.train_dataset["input_ids"]]
            warm_up, timed = (typical_batches(order, lengths, rows, n * accumulation) for n in (1, job["steps"]))
            # The heap grows once, and that belongs in the step that is not timed.
            warm_up[0] = max(timed, key=lambda batch: max(lengths[row] for row in batch))
            return [row for batch in warm_up + timed for row in batch]

        def training_step(self, model, inputs, *rest):
            mask = inputs.get("attention_mask")
            counts.append(inputs["input_ids"].numel() if mask is None else mask.sum())
            return super().training_step(model, inputs, *rest)

    class Marker(TrainerCallback):
        def on_step_end(self, *_, **__):
            mark_step(tokens=int(sum(counts)))
            counts.clear()

    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32, attn_implementation=attention)
    Sampled(model, arguments, train_dataset=load_from_disk(job["rows"]), callbacks=[Marker()]).train()


if __name__ == "__main__":
    run(*sys.argv[1:])
