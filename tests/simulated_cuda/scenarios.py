"""What runs on the simulated device. The tests and their child process both read this."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scenario:
    strategy: str = "single"
    family: str = "qwen2"
    precision: str = "bf16-mixed"
    attention: str = "varlen"
    lora: bool = False
    quantize: str | None = None
    recompute: bool = False
    share_prefixes: bool = False
    hold_prefixes: bool = False
    distill: bool = False
    replay: bool = False
    keep_gathered: bool = False
    context_parallel: int = 1
    expert_parallel: int = 1
    offload: bool = False
    float8: bool = False
    layers: int = 1
    # With two, validation runs between them, and the second finds Adam's moments and DDP's buckets in use.
    steps: int = 1
    plant: str | None = None  # a function of plants.py


SCENARIOS = {
    "single": Scenario(steps=2),
    "single-lora-recompute-prefixes": Scenario(lora=True, recompute=True, share_prefixes=True),
    "single-fp16-portable-softcap": Scenario(family="gemma2", precision="16-mixed", attention="portable", layers=2),
    "single-sinks-prefixes": Scenario(family="gpt_oss", share_prefixes=True, layers=2),
    "single-experts": Scenario(family="qwen3_moe"),
    "single-experts-lora": Scenario(family="qwen3_moe", lora=True),
    "single-qlora-experts": Scenario(family="qwen3_moe", lora=True, quantize="nf4"),
    "single-hybrid-prefixes": Scenario(family="qwen3_5_text", share_prefixes=True, layers=4),
    "single-held-hybrid": Scenario(family="qwen3_5_text", share_prefixes=True, hold_prefixes=True, layers=4),
    "ddp-held-sinks": Scenario("ddp", "gpt_oss", share_prefixes=True, hold_prefixes=True, layers=2),
    "fsdp-held-recompute": Scenario("fsdp", share_prefixes=True, hold_prefixes=True, recompute=True, steps=2),
    "fsdp-replay": Scenario("fsdp", replay=True, steps=2),
    "fsdp-distill-prefixes": Scenario("fsdp", share_prefixes=True, distill=True, steps=2),
    "fsdp-qlora": Scenario("fsdp", lora=True, quantize="nf4"),
    "ddp-fp16-prefixes": Scenario("ddp", precision="16-mixed", share_prefixes=True, steps=2),
    "ddp-lora-recompute-portable": Scenario("ddp", attention="portable", lora=True, recompute=True),
    "ddp-experts": Scenario("ddp", "qwen3_moe"),
    "fsdp-recompute": Scenario("fsdp", recompute=True, layers=2, steps=2),
    "fsdp-lora-portable-prefixes": Scenario("fsdp", attention="portable", lora=True, share_prefixes=True),
    "fsdp-context-experts-prefixes": Scenario("fsdp", "qwen3_moe", share_prefixes=True, context_parallel=2, steps=2),
    "fsdp-context-hybrid": Scenario("fsdp", "qwen3_5_text", context_parallel=2, layers=4),
    "fsdp-spread-experts": Scenario("fsdp", "qwen3_moe", expert_parallel=4, recompute=True, steps=2),
    "fsdp-spread-experts-lora": Scenario("fsdp", "gpt_oss", expert_parallel=2, lora=True, layers=2),
    "fsdp-offloaded-activations": Scenario("fsdp", recompute=True, offload=True, layers=3),
    "fsdp-kept-gathered": Scenario("fsdp", keep_gathered=True, layers=2),
    "hsdp-experts-recompute-prefixes": Scenario("hsdp", "qwen3_moe", recompute=True, share_prefixes=True),
}

# Each fault, and what it has to be reported as.
PLANTS = {
    "cpu_tensor": "wrong device",
    "cpu_scalar_tensor": "wrong device",
    "cpu_index": "wrong device",
    "tensor_from_a_list": "blocking copy",
    "boolean_index": "host read",
    "item_in_forward": "host read",
    "item_in_backward": "host read",
    "item_before_update": "host read",
}
FLOAT8 = {"fsdp-float8": Scenario("fsdp", float8=True, steps=2)}  # it needs torchao
ALL = SCENARIOS | {name: Scenario(plant=name) for name in PLANTS}
