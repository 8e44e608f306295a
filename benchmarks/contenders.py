"""The processes that benchmarks/throughput.py times. Each marks the end of every optimizer step."""

import json
import math
import os
import re
import resource
import sys
from pathlib import Path

import torch

from benchmarks.turns import mark
from sft_app.model.precision import compute_dtype

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def mark_step(**values: float) -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    mark(peak_gib=peak / 2**30, **values)


def run_sft_app(*overrides: str) -> None:
    """The real `train`, start-up check included. It leaves before the final save, as TRL saves nothing either."""

    from lightning.pytorch import Callback

    import sft_app
    from sft_app.model.flops import peak_flops

    config = sft_app.load_config(overrides)

    class Marker(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            metrics = module.last_step.metrics
            tokens = metrics["tokens/per_step"]
            # The logged rates count the time that the process was stopped. Their ratio does not.
            seconds = tokens / metrics["throughput/effective_tokens_per_s"]
            flops = metrics["throughput/mfu"] * seconds * peak_flops(DEVICE, config.trainer.precision)
            waited = metrics["throughput/data_wait_fraction"] * seconds
            mark_step(tokens=tokens, flops=flops, waited=waited, loss=metrics["train/loss"])
            if trainer.global_step == config.trainer.max_steps - 1:
                os._exit(0)

    trainer = sft_app.make_trainer(config, callbacks=[Marker()])
    trainer.fit(sft_app.SftModule(config), datamodule=sft_app.SftDataModule(config))


def run_trl(job_file: str, setting: str) -> None:
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    job = json.loads(Path(job_file).read_text())
    layout, rows_per_batch, attention = re.fullmatch(r"([a-z]+)(\d*)-(.+)", setting).groups()
    rows = job["rows"]
    batch_size = int(rows_per_batch or 1)
    accumulation = math.ceil(len(rows) / job["steps"] / batch_size)
    warm_up = rows[: accumulation * batch_size]
    if layout == "packed":
        accumulation = math.ceil(job["tokens_per_step"] / job["max_length"] / batch_size)
    elif layout != "grouped":  # these keep the order, so the step that is not timed can be short
        warm_up[2 * batch_size :] = [{key: ids[-8:] for key, ids in row.items()} for row in warm_up[2 * batch_size :]]
    arguments = SFTConfig(
        output_dir=str(Path(job_file).with_name(setting)),
        num_train_epochs=1,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=accumulation,
        train_sampling_strategy="group_by_length" if layout == "grouped" else "sequential",
        packing=layout == "packed",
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

    class Counting(SFTTrainer):
        def training_step(self, model, inputs, *rest):
            mask = inputs.get("attention_mask")
            counts.append(inputs["input_ids"].numel() if mask is None else mask.sum())
            return super().training_step(model, inputs, *rest)

    class Marker(TrainerCallback):
        def on_step_end(self, *_, **__):
            mark_step(tokens=int(sum(counts)))
            counts.clear()

    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32, attn_implementation=attention)
    Counting(model, arguments, train_dataset=Dataset.from_list(warm_up + rows), callbacks=[Marker()]).train()


def run_matrix_products(precision: str) -> None:
    size = 8192 if DEVICE.type == "cuda" else 1024
    left, right, result = torch.randn(3, size, size, device=DEVICE, dtype=compute_dtype(precision))
    while True:
        for _ in range(5):
            torch.mm(left, right.T, out=result)
        mark_step(flops=5 * 2 * size**3)


if __name__ == "__main__":
    {"sft_app": run_sft_app, "trl": run_trl, "matrix": run_matrix_products}[sys.argv[1]](*sys.argv[2:])
