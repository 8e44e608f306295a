"""The parts at toy size: they pass as the product is, and fail when a fault is planted in it."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from qualify import models
from qualify.commands import Run
from qualify.context import Context
from qualify.machine import ROOT, Machine, preload
from qualify.parts import PARTS, attention, speed
from sft_app.lightning import module
from sft_app.model.attention import backends, interface, varlen

PART = {part.name: replace(part, seconds=600) for part in PARTS}


@pytest.fixture(scope="module", autouse=True)
def preloaded():
    with mock.patch.dict(os.environ):
        preload(["qualify.reference"])


def fused_call(query, key, value, offsets, terms, *, rounds_scores=False):
    """SDPA on a CPU is a fused kernel too, and rounds as those of a GPU do."""
    parts = []
    for (a, b), (c, d) in zip(pairwise(offsets.queries.tolist()), pairwise(offsets.keys.tolist()), strict=True):
        q, k, v = (t.transpose(0, 1)[None] for t in (query[a:b], key[c:d], value[c:d]))
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        distance = torch.arange(d - c)[a - b :, None] - torch.arange(d - c)
        seen = (distance >= 0) & (distance < (terms.window or d - c))
        if rounds_scores:
            out = (q @ k.mT * terms.scale).masked_fill(~seen, -torch.inf).softmax(-1) @ v
        else:
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=terms.scale)
        parts.append(out[0].transpose(0, 1))
    return torch.cat(parts)


def rounded_scores(*args):
    return fused_call(*args, rounds_scores=True)


def wide_window(query, key, value, offsets, terms):
    return fused_call(query, key, value, offsets, replace(terms, window=terms.window and terms.window + 1))


def lost_prefix(query, key, value, offsets, terms):
    spans = zip(offsets.queries.diff().tolist(), offsets.keys[1:].tolist(), strict=True)
    own = torch.cat([torch.arange(end - count, end) for count, end in spans])
    return fused_call(query, key[own], value[own], replace(offsets, keys=offsets.queries), terms)


def no_key_gradient(query, key, value, offsets, terms):
    return fused_call(query, key.detach() + 0 * key, value, offsets, terms)


@pytest.mark.parametrize(
    ("call", "failing"),
    [
        (fused_call, set()),
        (rounded_scores, {"large scores"}),
        (wide_window, {"window", "shared prefixes, window"}),
        (lost_prefix, {"shared prefixes", "shared prefixes, window", "held prefix, in place"}),
        (no_key_gradient, {name for name, case in attention.cases(on_gpu=False).items() if not case.sinks}),
    ],
)
def test_attention_fails_exactly_the_cases_that_a_kernel_gets_wrong(qualify, monkeypatch, call, failing):
    def choose(name, needs, device, precision):
        if name != "varlen":
            return backends.choose_backend(name if call is fused_call else "flash", needs, device, precision)
        kernel = partial(varlen.varlen_attention, call)
        return replace(backends.PORTABLE, kernel=kernel, features=frozenset()), None

    monkeypatch.setattr("qualify.small_runs.choose_backend", choose)
    found = qualify(PART["attention"])
    failed = {name for name, check in found.checks.items() if check["status"] == "failed"}
    assert failed == {f"varlen, {precision}, {case}" for precision in ("bf16", "fp16") for case in failing}
    assert found.code == bool(failing)
    assert found.checks["flash, bf16"]["status"] == "not run"
    assert failing or found.checks["portable, bf16, large scores"]["status"] == "passed"


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "checks"), [("resume", 3), ("one_rank", 3), ("trees", 2), ("distill", 1), ("replay", 1), ("offloading", 1)]
)
def test_the_part_passes_at_toy_size(qualify, name, checks):
    found = qualify(PART[name])
    assert [check["status"] for check in found.checks.values()] == ["passed"] * checks, found.table


@pytest.mark.long
def test_the_images_part_fails_where_an_image_is_seen_causally(qualify, monkeypatch):
    monkeypatch.setattr(interface, "find_spans", lambda *_: [])
    found = qualify(PART["images"])
    assert [check["status"] for check in found.checks.values()] == ["passed", "failed"], found.table


@pytest.mark.slow
def test_training_fails_only_in_the_precision_whose_gradient_is_wrong(qualify, monkeypatch):
    backward = module.SftModule.manual_backward

    def wrong_in_bf16(self, loss):
        backward(self, loss * (1.1 if self.run.spec.precision == "bf16-mixed" else 1))

    monkeypatch.setattr(module.SftModule, "manual_backward", wrong_in_bf16)
    found = qualify(PART["training"])
    assert [check["status"] for check in found.checks.values()] == ["passed", "failed", "passed"], found.table


@pytest.mark.parametrize(("cards", "hosts", "local_ranks"), [(1, 2, [0, 0]), (2, 1, [0, 1])])
def test_ranks_that_share_a_card_pose_as_nodes(tmp_path, cards, hosts, local_ranks):
    context = Context(Machine("NVIDIA H100", cards, 78.0, True, {}, "fork"), tmp_path, tmp_path / "log")
    environments = [Run(context, "run", [], 2)._environment(rank, 1234) for rank in range(2)]
    assert len({environment.get("NCCL_HOSTID") for environment in environments}) == hosts
    assert [environment["LOCAL_RANK"] for environment in environments] == local_ranks


@pytest.mark.parametrize(
    ("cards", "free_gib", "largest"), [(1, 22, "0.5B"), (1, 44, "1.5B"), (1, 78, "3B"), (8, 78, "7B")]
)
def test_full_fine_tuning_takes_the_largest_shape_that_fits(cards, free_gib, largest):
    lora, _, full, _ = speed.workloads(Machine("card", cards, free_gib, True, {}, "fork"))
    assert (full.shape.name, full.ranks) == (f"Qwen2.5-{largest}", cards)
    assert lora.needed_gib < free_gib


def test_the_7b_shape_is_the_real_one_and_its_samples_fill_the_packs(tmp_path):
    models.save_config(tmp_path, models.QWEN_7B)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    assert model.num_parameters() == 7_615_616_512
    assert models.QWEN_7B.parameters == pytest.approx(model.num_parameters(), rel=1e-3)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    for chat in speed._chats(tmp_path, 512, 3):
        assert len(tokenizer.encode(tokenizer.apply_chat_template(chat["messages"], tokenize=False))) == 512


@pytest.mark.slow
def test_the_whole_command_passes_without_the_optional_libraries(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(dict.fromkeys(['datasets', 'wandb', 'pytest', 'tests']))\n"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-m", "qualify", "--out", tmp_path / "out"], cwd=ROOT, env=environment)
    record = json.loads((tmp_path / "out" / "results.json").read_text())
    wanted = dict.fromkeys(PART, "passed") | {"trl": "not run"}
    wanted |= dict.fromkeys(("float8", "speed-float8"), "not run") if not find_spec("torchao") else {}
    wanted |= {} if find_spec("deepspeed") else {"deepspeed": "not run"}
    assert {part["name"]: part["status"] for part in record["parts"]} == wanted
    assert done.returncode == 0
