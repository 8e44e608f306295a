import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sft_app.model.generate import can_batch, generate

STOP_IDS = (2, 3, 4)
SMALL = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [8.0] * 4,
    "original_max_position_embeddings": 72,
}
# name: (model type, settings, whether it can be batched)
MODELS = {
    "llama": ("llama", ATTENTION, True),
    "sliding window": ("mistral", ATTENTION | {"sliding_window": 6}, True),
    "learned positions": ("gpt2", {"n_head": 4}, True),
    "alibi": ("bloom", {"n_head": 4}, True),
    "longrope": ("llama", ATTENTION | {"rope_parameters": LONGROPE, "max_position_embeddings": 576}, False),
    "recurrent": ("mamba", {"state_size": 4}, False),
}


def build(model_type, settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SMALL | settings, bos_token_id=0, eos_token_id=2, pad_token_id=0)
    return AutoModelForCausalLM.from_config(config).eval()


def words(rng, count):
    return [rng.randrange(5, 32) for _ in range(count)]


def reference(model, prompt, limit):
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=limit, eos_token_id=list(STOP_IDS)
    )
    tokens = output[0, len(prompt) :].tolist()
    return (tuple(tokens[:-1]), True) if tokens[-1] in STOP_IDS else (tuple(tokens), False)


@pytest.mark.parametrize("name", MODELS)
def test_equals_reference_generation_of_one_prompt_at_a_time(name):
    model_type, settings, batched = MODELS[name]
    model, rng = build(model_type, settings), random.Random(0)
    system = words(rng, 70)
    prompts = [system + words(rng, rng.randint(0, 9)) for _ in range(6)] + [words(rng, n) for n in (1, 5, 5, 50)]
    prompts += prompts[:1]
    rng.shuffle(prompts)
    expected = [reference(model, prompt, 6) for prompt in prompts]
    model.generation_config.repetition_penalty = 5.0  # greedy means greedy, whatever the model ships with

    results = generate(model, prompts, stop_ids=STOP_IDS, max_new_tokens=6, batch_size=4)

    assert can_batch(model, system) is batched
    assert [(result.tokens, result.stopped) for result in results] == expected


def test_a_prefix_is_computed_once_and_finished_rows_are_not():
    model, rng = build("llama", ATTENTION), random.Random(1)
    systems = [words(rng, 200), words(rng, 150)]
    prompts = [systems[index % 2] + [5 + index] + words(rng, rng.randint(1, 8)) for index in range(24)]
    computed = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel()))
    can_batch(model, prompts[0])
    probe = sum(computed)

    results = generate(model, prompts, stop_ids=STOP_IDS, max_new_tokens=12, batch_size=5)

    assert {result.stopped for result in results} == {True, False}
    own_tokens = sum(map(len, prompts)) - 12 * (200 + 150)
    fed_back = sum(len(result.tokens) - (not result.stopped) for result in results)
    assert sum(computed) - 2 * probe == 200 + 150 + own_tokens + fed_back


def test_a_model_that_continues_its_cache_wrongly_is_not_batched():
    model = build("llama", ATTENTION)

    def restart_positions(_, args, kwargs):
        return args, kwargs | {"position_ids": torch.arange(kwargs["input_ids"].shape[1])[None]}

    model.register_forward_pre_hook(restart_positions, with_kwargs=True)
    assert not can_batch(model, words(random.Random(0), 8))


def test_generation_ends_with_the_context():
    model = build("gpt2", {"n_head": 4, "n_positions": 16})
    results = generate(model, [[5] * 13, [6] * 10], stop_ids=(), max_new_tokens=50, batch_size=2)
    assert [len(result.tokens) for result in results] == [3, 6]
