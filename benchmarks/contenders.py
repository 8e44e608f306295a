"""This trainer and a plain matrix product, as processes for benchmarks/throughput.py to time."""

import os
import resource
import sys

import torch
from lightning.pytorch import Callback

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


class StepMarker(Callback):
    def on_train_batch_end(self, *_):
        mark()


def run_sft_app(*overrides: str) -> None:
    """The real `train`, start-up check included. It leaves before the final save, as TRL saves nothing either."""

    import sft_app
    from sft_app.model.flops import peak_flops

    config = sft_app.load_config(overrides)

    class Marker(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            metrics = module.run.last_step.metrics
            tokens = metrics["tokens/per_step"]
            # The logged rates count the time that the process was stopped. Their ratio does not.
            seconds = tokens / metrics["throughput/effective_tokens_per_s"]
            flops = metrics["throughput/mfu"] * seconds * peak_flops(DEVICE, config.trainer.precision)
            waited = metrics["throughput/data_wait_fraction"] * seconds
            samples = metrics["throughput/samples_per_s"] * seconds
            mark_step(tokens=tokens, samples=samples, flops=flops, waited=waited, loss=metrics["train/loss"])
            if trainer.global_step == config.trainer.max_steps - 1:
                os._exit(0)

    trainer = sft_app.make_trainer(config, callbacks=[Marker()])
    trainer.fit(sft_app.SftModule(config), datamodule=sft_app.SftDataModule(config))


def run_matrix_products(precision: str) -> None:
    size = 8192 if DEVICE.type == "cuda" else 1024
    left, right, result = torch.randn(3, size, size, device=DEVICE, dtype=compute_dtype(precision))
    while True:
        for _ in range(5):
            torch.mm(left, right.T, out=result)
        mark_step(flops=5 * 2 * size**3)


if __name__ == "__main__":
    {"sft_app": run_sft_app, "matrix": run_matrix_products}[sys.argv[1]](*sys.argv[2:])
