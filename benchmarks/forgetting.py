"""What finished runs forgot: their `val/drift`, beside the loss on public chats and the answer to a plain question.

    python -m benchmarks.forgetting RUN [RUN ...] --chats chats.jsonl [more.jsonl ...] [--test test.jsonl]

Plain transformers computes the loss, on one chat at a time. With `--test`, each export is also scored by exact match.
"""

import argparse
import json
from pathlib import Path

import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.defaults import exact_match
from sft_app.autotune.hyperparameters import prepare_for
from sft_app.config.compose import compose_config
from sft_app.data.corpus import Corpus
from sft_app.export.destinations import read_manifest
from sft_app.storage import read_lines

QUESTION = "What is the capital of France?"
CHATS, TOKENS = 32, 384


def read_chats(path: str, base: str) -> Corpus:
    words = f"data.max_rows={CHATS}", f"data.max_length={TOKENS}", "data.overflow=truncate", "data.val_fraction=0"
    config = compose_config([f"model.name={base}", f"data.path={path}", *words])
    return prepare_for(config, enforce_limits=False).train


@torch.no_grad()
def general_ability(name: str, chats: dict[str, Corpus]) -> dict[str, object]:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    found: dict[str, object] = {}
    for label, corpus in chats.items():
        total = 0.0
        for index in range(len(corpus)):
            ids = torch.tensor(corpus.tokens(index), dtype=torch.long)[None]
            labels = ids.masked_fill(~torch.tensor(corpus.loss_mask(index)), -100)
            total += model(ids, labels=labels).loss.item() * int(corpus.supervised[index])
        found[label] = round(total / int(corpus.supervised.sum()), 4)
    turns = [{"role": "user", "content": QUESTION}]
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return found | {"answer": tokenizer.decode(written, skip_special_tokens=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--chats", nargs="+", required=True)
    parser.add_argument("--test")
    args = parser.parse_args()
    base = yaml.safe_load((args.runs[0] / "config.yaml").read_text())["model"]["name"]
    chats = {Path(path).stem: read_chats(path, base) for path in args.chats}
    print("RESULT base", json.dumps(general_ability(base, chats)), flush=True)
    for run in args.runs:
        step = read_manifest(run / "export")["step"]
        line = next(line for line in read_lines(run / "metrics.jsonl") if line["step"] == step)
        result = {key: line.get(key) for key in ("step", "val/loss", "val/drift")}
        result |= general_ability(str(run / "export"), chats)
        if args.test:
            result["exact_match"] = exact_match(run, args.test, [])
        print("RESULT", run.name, json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
