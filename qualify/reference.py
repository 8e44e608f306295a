"""The reference: the unmodified transformers model in fp32, one sample at a time, with no code of sft_app."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from qualify.commands import Run
from qualify.context import require
from qualify.data import Row, read_jsonl
from qualify.results import CheckResult
from qualify.small_runs import LEARNING_RATE, TOLERANCES, Curves, Inputs


def train_like(run: Run, inputs: Inputs) -> Curves:
    """Plain AdamW on the samples that each step of `run` had."""
    model, tokenizer = _load(inputs.model, run.context.machine.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0.0)
    chats, losses, norms = read_jsonl(inputs.chats), [], []
    for step in run.lines("samples.jsonl"):
        samples = [chats[int(name.rpartition(":")[2]) - 1] for name in step["samples"]["id"]]
        loss = _mean_loss(model, tokenizer, samples)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms


def check_export(check: CheckResult, run: Run, inputs: Inputs, precision: str) -> None:
    """Loaded by transformers, the export has the held-out loss with which the run ended."""
    found = run.context.call(_loss_of, run.folder / "export", inputs.held_out, run.context.machine.device)
    before, *_, after = run.series("val/loss")
    check.figures |= {"export_loss": found, "run_loss": after, "untrained_loss": before}
    check.detail = f"held-out loss {found:.4f}; the run's went from {before:.4f} to {after:.4f}"
    require(abs(found - after) <= min(TOLERANCES[precision][0] * after, (before - after) / 10), check.detail)


@torch.no_grad()
def _loss_of(folder: Path, chats: Path, device: str) -> float:
    model, tokenizer = _load(folder, device)
    return _mean_loss(model, tokenizer, read_jsonl(chats)).item()


def _load(folder: Path, device: str) -> tuple[Any, Any]:
    model: Any = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", use_kernels=False
    )
    return model.to(device), AutoTokenizer.from_pretrained(folder)


def _mean_loss(model: Any, tokenizer: Any, chats: list[Row]) -> torch.Tensor:
    losses = []
    for chat in chats:
        tokens, targets = (torch.tensor(part, device=model.device) for part in _encode(tokenizer, chat))
        logits = model(input_ids=tokens[None], use_cache=False).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits[targets - 1], tokens[targets], reduction="none"))
    return torch.cat(losses).mean()


def _encode(tokenizer: Any, chat: Row) -> tuple[list[int], list[int]]:
    """The tokens up to the end of the last answer, and the places of those that carry loss."""
    tokens: list[int] = []
    targets: list[int] = []
    for message in chat["messages"]:
        tokens += tokenizer.encode("\n" * bool(tokens) + f"<|im_start|>{message['role']}\n")
        content = tokenizer.encode(message["content"] + "<|im_end|>")
        if message["role"] == "assistant":
            targets += range(len(tokens), len(tokens) + len(content))
        tokens += content
    return tokens, targets
