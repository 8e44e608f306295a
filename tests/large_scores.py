"""A model whose attention scores are as large as Qwen2-7B's, and replacements for a fused kernel."""

from functools import partial
from itertools import pairwise

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2ForCausalLM

from sft_app.model import path_switch
from sft_app.model.attention.backends import PORTABLE, Backend
from sft_app.model.attention.varlen import varlen_attention

BIAS = 272.0


@torch.no_grad()
def with_large_scores(llama, bias=BIAS):
    """As a Qwen2, whose first layer has a constant in the slowest rotary pair of each query and key head.

    That adds nearly the same to every score, so in fp32 the bias changes next to nothing.
    """
    settings = {name: value for name, value in llama.config.to_dict().items() if name != "model_type"}
    model = Qwen2ForCausalLM(Qwen2Config(**settings))
    for weight in model.parameters():
        weight.zero_()
    model.load_state_dict(llama.state_dict(), strict=False)
    attention = model.model.layers[0].self_attn
    size = attention.head_dim
    for layer in (attention.q_proj, attention.k_proj):
        layer.weight.view(-1, size, layer.in_features)[:, [size // 2 - 1, size - 1]] = 0
        layer.bias.view(-1, size)[:, size // 2 - 1] = bias
    return model


def save_with_large_scores(name, folder):
    with_large_scores(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)).save_pretrained(folder)


def _by_segment(attend, query, key, value, offsets, terms):
    assert terms.window is None
    spans = zip(pairwise(offsets.queries.tolist()), pairwise(offsets.keys.tolist()), strict=True)
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    query, key, value = (t.transpose(0, 1)[None] for t in (query, key, value))
    parts = [attend(query[:, :, a:b], key[:, :, c:d], value[:, :, c:d], terms.scale) for (a, b), (c, d) in spans]
    return torch.cat(parts, 2)[0].transpose(0, 1)


def _sdpa(query, key, value, scale):
    mask = causal_lower_right(query.shape[2], key.shape[2])
    return scaled_dot_product_attention(query, key, value, mask, scale=scale)


def _rounding_scores(query, key, value, scale):
    seen = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(key.shape[2] - query.shape[2])
    return (query @ key.mT * scale).masked_fill(~seen, -torch.inf).softmax(-1) @ value


def backend(label, call):
    return Backend("flash", label, partial(varlen_attention, call), frozenset())


def sdpa_call(*arguments):
    return _by_segment(_sdpa, *arguments)


def _leaking_call(query, key, value, offsets, terms):
    whole = [torch.tensor([0, len(tensor)]) for tensor in (query, key)]
    return sdpa_call(query, key, value, type(offsets)(*whole, len(query), len(key)), terms)


FUSED = backend("fused", sdpa_call)
ROUNDING = backend("rounding", partial(_by_segment, _rounding_scores))
LEAKING = backend("leaking", _leaking_call)


def offer(monkeypatch, *backends):
    """These are installed, the first being the fastest. Naming a back end leaves out the portable one."""

    def usable_backends(requested, *_):
        return [*backends, *[PORTABLE] * (requested == "auto")], None

    monkeypatch.setattr(path_switch, "usable_backends", usable_backends)
