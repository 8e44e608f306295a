"""What exporting a sharded model adds to the memory of the process that writes it.

    python -m benchmarks.export_memory

A random model of 2 GiB in fp32 is trained for one step under FSDP on two ranks. `export` then runs in a fresh process,
with and without its check. Mapped files are counted apart, since the system takes those pages back when it needs them.
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import sft_app
from tests.helpers import random_chats, save_tiny_model, write_jsonl

SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 36, "initializer_range": 0.02}


def resident(pid: int) -> tuple[int, int]:
    """Bytes that no file backs, and all."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return 1024 * int(status["RssAnon"].split()[0]), 1024 * int(status["VmRSS"].split()[0])


def imported() -> int:
    import transformers.models.llama.modeling_llama  # noqa: F401

    import sft_app.commands.export  # noqa: F401

    return multiprocessing.current_process().pid or 0


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = save_tiny_model(folder / "model", **SHAPE)
        size = sum(path.stat().st_size for path in model.glob("*.safetensors"))
        words = [
            *(f"model.name={model}", f"data.path={write_jsonl(folder / 'chats.jsonl', random_chats(20))}"),
            *("trainer=fsdp", "trainer.devices=2", "trainer.max_steps=1", "trainer.precision=32-true"),
            *("data.max_length=128", "batch.tokens_per_step=256", "data.val_fraction=0", "verify.at_start=false"),
            *("logger=none", "logger.report=false", "export.check=false", f"run_dir={folder / 'run'}"),
        ]
        subprocess.run([sys.executable, "-m", "sft_app", "train", *words], check=True, stdout=sys.stderr)
        for check in ("false", "true"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                pid = pool.submit(imported).result()
                samples = [resident(pid)]
                done = pool.submit(sft_app.main, ["export", f"run_dir={folder / 'run'}", f"export.check={check}"])
                while not done.done():
                    samples.append(resident(pid))
                    time.sleep(0.005)
                if done.result():
                    sys.exit("The export failed.")
            own, mapped = ((max(series) - series[0]) / size for series in zip(*samples, strict=True))
            print(f"export.check={check}: adds {own:.0%} of {size / 2**30:.2f} GiB, or {mapped:.0%} with mapped files")


if __name__ == "__main__":
    main()
