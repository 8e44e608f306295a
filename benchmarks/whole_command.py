"""`sft-app train` from its start to its export, beside a script that does the least that TRL needs. They take turns.

    python -m benchmarks.whole_command gsm8k_1000.jsonl

The rows have `question` and `answer`. This trainer runs with no setting. TRL gets as many training and validation rows
and its fastest batches, validates once, and saves only the model.
"""

import atexit
import sys
import tempfile
from pathlib import Path

from benchmarks.turns import mark, take_turns

MODEL, TRL_BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 4


def run_sft_app(path: str, folder: str) -> None:
    from sft_app import cli

    # Each step's mark lets the one that is behind have the next turn.
    marker = "+callbacks.marker._target_=benchmarks.contenders.StepMarker"
    sys.argv[1:] = ["train", f"data.path={path}", f"data.cache_dir={folder}/cache", f"run_dir={folder}/run", marker]
    cli.run()


def run_trl(path: str, folder: str, held_out: str, accumulation: str) -> None:
    import torch
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Marker(TrainerCallback):
        def on_step_end(self, *_, **__):
            mark()

    def as_chat(row: dict) -> dict:
        prompt, answer = {"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}
        return {"prompt": [prompt], "completion": [answer]}

    rows = load_dataset("json", data_files=path, split="train", cache_dir=f"{folder}/trl-cache")
    rows = rows.map(as_chat, remove_columns=rows.column_names).train_test_split(int(held_out), seed=0)
    arguments = SFTConfig(
        output_dir=f"{folder}/trl",
        num_train_epochs=1,
        per_device_train_batch_size=TRL_BATCH,
        per_device_eval_batch_size=TRL_BATCH,
        gradient_accumulation_steps=int(accumulation),
        train_sampling_strategy="group_by_length",
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="eager")
    trainer = SFTTrainer(model, arguments, train_dataset=rows["train"], eval_dataset=rows["test"], callbacks=[Marker()])
    trainer.train()
    trainer.evaluate()
    trainer.save_model()


def main(path: str) -> None:
    from sft_app.autotune.hyperparameters import prepare_for, with_hyperparameters
    from sft_app.config.compose import compose_config

    data = prepare_for(config := compose_config([f"data.path={path}"]))
    config = with_hyperparameters(config, data)
    if config.trainer.epochs != 1:
        raise SystemExit("This trainer would repeat so small a file. Give it more rows.")
    accumulation = max(1, round(config.batch.tokens_per_step / data.train.lengths.mean() / TRL_BATCH))
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = ([__spec__.name, "--as", name, path, folder] for name in ("sft_app", "TRL"))
        commands = {"sft_app": ours, "TRL": [*theirs, str(len(data.validation)), str(accumulation)]}
        results = take_turns(commands, Path(folder), beside={})
    seconds = {name: sum(one["seconds"] for one in marks) for name, marks in results.items()}
    for name, (first, *steps, last) in results.items():
        ends = f"{first['seconds']:.0f} s to the end of step 1, {last['seconds']:.0f} s after the last"
        print(f"{name}: {seconds[name]:.0f} s for {len(steps) + 1} steps; {ends}")
    print(f"This trainer takes {seconds['sft_app'] / seconds['TRL']:.0%} of TRL's time")


if __name__ == "__main__" and sys.argv[1] == "--as":
    mark()
    atexit.register(mark)
    {"sft_app": run_sft_app, "TRL": run_trl}[sys.argv[2]](*sys.argv[3:])
elif __name__ == "__main__":
    main(*sys.argv[1:])
