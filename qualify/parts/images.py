"""Images: `verify` on each fast path, and a step in half precision against the unmodified model in fp32."""

from importlib.util import find_spec
from pathlib import Path

from qualify.commands import Run
from qualify.context import Context, NotRun, require
from qualify.data import Row, read_jsonl, write_jsonl
from qualify.small_runs import PRECISION_NAMES, TOLERANCES, curves, worst_error

# Tiles; attention both ways; three axes of positions, also in a hybrid; and both ways in only some layers.
_FAMILIES = ("idefics3", "gemma3", "qwen2_5_vl", "qwen3_5", "gemma4")


def run(context: Context) -> None:
    precision = context.machine.half_precision
    for family in _FAMILIES if context.machine.cards else _FAMILIES[:2]:
        with context.check(f"{family}, {PRECISION_NAMES[precision]}") as check:
            model, chats = context.call(_make_inputs, context.scratch / family, family)
            words = [f"model.name={model}", f"data.path={chats}", f"trainer.precision={precision}"]
            words += ["data.val_fraction=0", "batch.tokens_per_step=8192", "trainer.max_steps=1"]
            words += ["packing.require=true", "packing.share_prefixes=true", "model.train_vision=true"]
            Run(context, f"{family}-verify", [*words, "verify.packs=1"]).command("verify")
            trained = Run(context, f"{family}-train", words).command("train")
            wanted = context.call(_reference_step, model, read_jsonl(chats), context.machine.device)
            loss, norm = (worst_error(found, [one]) for found, one in zip(curves(trained), wanted, strict=True))
            check.figures |= {"loss_error": loss, "grad_norm_error": norm}
            check.detail = f"loss within {loss:.1e}, gradient norm {norm:.1e}"
            require(loss <= TOLERANCES[precision][0] and norm <= TOLERANCES[precision][1], check.detail)


def _make_inputs(folder: Path, family: str) -> tuple[Path, Path]:
    from qualify import vision_models

    if family in vision_models.NEED_TORCHVISION and not find_spec("torchvision"):
        raise NotRun("needs torchvision")
    model = vision_models.save_vision_model(folder / "model", family)
    return model, write_jsonl(folder / "chats.jsonl", vision_models.image_chats(folder, 24))


def _reference_step(folder: Path, chats: list[Row], device: str) -> tuple[float, float]:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    from qualify.vision_models import losses_alone

    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager", use_kernels=False)
    loss = losses_alone(model.to(device), AutoProcessor.from_pretrained(folder), chats).mean()
    loss.backward()
    return loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
