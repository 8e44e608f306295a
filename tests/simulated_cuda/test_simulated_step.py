"""The real training step and validation, on fake CUDA tensors."""

import json

import pytest

from tests.simulated_cuda.scenarios import PLANTS, SCENARIOS


@pytest.fixture(scope="module")
def outcomes(run_simulated, tmp_path_factory):
    result = tmp_path_factory.mktemp("simulated") / "outcomes.json"
    run_simulated("tests.simulated_cuda.child", result)
    return json.loads(result.read_text())


def assert_stays_on_device(outcome):
    """The one wait that a step is allowed is the copy of its results."""
    for phase, findings in outcome["findings"].items():
        allowed = [found for found in findings if (found["kind"], found["function"]) == ("host read", "collect")]
        faults = {"{kind}: {operator} at {place}".format(**found) for found in findings if found not in allowed}
        assert not faults, f"{phase}: {'; '.join(sorted(faults))}"
        assert "error" not in outcome, outcome["error"]
        assert len(allowed) == 1, phase
    assert outcome["findings"], outcome["error"]


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_step_stays_on_the_device(outcomes, name):
    assert_stays_on_device(outcomes[name])


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_scenario_runs_what_it_names(outcomes, name):
    scenario, outcome = SCENARIOS[name], outcomes[name]
    assert "error" not in outcome, outcome["error"]
    assert list(outcome["operators"]) == ["step 1", "validation", "step 2"][: 2 * scenario.steps - 1]
    assert outcome["micro_batches"] == [
        {"samples": count, "shares_prefixes": bool(count) and scenario.share_prefixes}
        for count in ([0, 2, 2, 0] if scenario.hold_prefixes else [4, 0])
    ]
    ran = outcome["operators"][f"step {scenario.steps}"]
    expected = {
        "_fused_adamw_": True,
        "_log_softmax": scenario.distill or scenario.replay,
        "_varlen_attn_backward": scenario.attention == "varlen",
        "_amp_update_scale_": scenario.precision == "16-mixed",
        "embedding_dense_backward": not scenario.lora and scenario.strategy in ("fsdp", "hsdp"),
        # It merges a prefix that is read in place, and also a sink.
        "logaddexp": (scenario.share_prefixes or scenario.family == "gpt_oss") and scenario.attention == "varlen",
        # It finds the targets once the tails are cut, or each expert's rows.
        "searchsorted": scenario.family in ("qwen3_moe", "gpt_oss") or scenario.context_parallel == 1,
        # The last layer ran on the targets alone. Beyond the held prefix, every token is one.
        "index_copy": scenario.family not in ("qwen3_moe", "gpt_oss") and not scenario.hold_prefixes,
        "_grouped_mm": scenario.family in ("qwen3_moe", "gpt_oss"),
        "_reduce_scatter_base_": scenario.strategy in ("fsdp", "hsdp"),
        "allreduce_": scenario.strategy in ("ddp", "hsdp") or scenario.context_parallel > 1,
        "alltoall_base_": max(scenario.context_parallel, scenario.expert_parallel) > 1,
    }
    assert {operator: operator in ran for operator in expected} == expected
    if scenario.attention == "varlen" and not scenario.share_prefixes:
        assert ran["_varlen_attn"] == ran["_varlen_attn_backward"] * (2 if scenario.recompute else 1)


@pytest.mark.extras
def test_float8_stays_on_the_device_and_out_of_validation(run_simulated, tmp_path):
    run_simulated("tests.simulated_cuda.child", tmp_path / "outcomes.json", "fsdp-float8")
    outcome = json.loads((tmp_path / "outcomes.json").read_text())["fsdp-float8"]
    assert_stays_on_device(outcome)
    products = [ran.get("_scaled_mm", 0) for ran in outcome["operators"].values()]
    assert products == [2 * 7 * 2, 0, 2 * 7 * 2]  # for two micro-batches, seven layers' results and inputs' gradients


def test_weights_that_are_kept_are_gathered_once_in_a_step(outcomes):
    """Two layers and the root, over two micro-batches. Otherwise a layer is gathered for each pass."""
    gathers = {
        name: outcomes[name]["operators"]["step 1"]["_allgather_base_"]
        for name in ("fsdp-kept-gathered", "fsdp-recompute")
    }
    assert gathers == {"fsdp-kept-gathered": 3, "fsdp-recompute": 2 * (1 + 2 * 2)}


@pytest.mark.parametrize(("plant", "kind"), PLANTS.items())
def test_a_planted_fault_fails(outcomes, plant, kind):
    with pytest.raises(AssertionError, match=rf"{kind}: \S+ at tests/simulated_cuda/plants\.py"):
        assert_stays_on_device(outcomes[plant])
