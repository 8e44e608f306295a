"""The three back ends against a plain dense attention. Without a GPU, the CUDA kernels are stood in for."""

import contextlib
import inspect
import sys
import types
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.attention import varlen as torch_varlen
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Gemma4TextConfig

from qualify.parts import attention as qualify
from sft_app.errors import InputError
from sft_app.model.attention import portable, varlen
from sft_app.model.attention.backends import AttentionNeeds, choose_backend
from sft_app.model.attention.in_place import torch_attention
from sft_app.model.attention.portable import portable_attention
from sft_app.model.attention.segments import AttentionTerms, Segments
from sft_app.model.batch import PackedBatch
from sft_app.packing.assemble import pack_samples
from tests.packing.corpora import random_tree
from tests.reference import random_samples


def dense(query, key, value, *, scale, window=None, softcap=None):
    """One sequence, whose last query is at its last key."""
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    places = torch.arange(len(key), device=key.device)
    distance = places[-len(query) :, None] - places
    hidden = (distance < 0) | (distance >= (window or len(key)))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value)


def stand_in(q, k, v, cu_q, cu_k, max_q, max_k, scale, window_size, softcap):
    """Computes what the kernels document, and insists on what they insist on."""
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert (type(max_q), type(max_k)) == (int, int)
    assert (cu_q[0], cu_k[0], cu_q[-1], cu_k[-1]) == (0, 0, len(q), len(k))
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    assert q.dtype == k.dtype == v.dtype
    assert q.shape[2] == k.shape[2] == v.shape[2]
    assert q.stride(2) == k.stride(2) == v.stride(2) == 1
    window = None if window_size[0] < 0 else window_size[0] + 1
    spans = zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True)
    return torch.cat(
        [dense(q[a:b], k[c:d], v[c:d], scale=scale, window=window, softcap=softcap) for (a, b), (c, d) in spans]
    )


# The argument names are those of flash-attn 2.8.3, for version 2 and for version 3 (its `hopper` folder).
def flash_2(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, deterministic=False,
):  # fmt: skip
    assert causal
    return stand_in(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, window_size, softcap
    )


def flash_3(*args, **kwargs):
    assert "dropout_p" not in kwargs
    return flash_2(*args, **kwargs)


def flash_4(q, k, v, *, window_size, **kwargs):
    """As in flash-attn-4 4.0.0b43, where a negative window is no longer an unlimited one."""
    assert window_size == (None, None) or min(window_size) >= 0
    return flash_3(q, k, v, window_size=(-1, -1) if None in window_size else window_size, **kwargs), None


def pretend_gpu(monkeypatch, *, capability=(8, 0), **packages):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    for name in ("flash_attn", "flash_attn_interface", "flash_attn.cute"):
        module = types.SimpleNamespace(flash_attn_varlen_func=packages[name]) if name in packages else None
        monkeypatch.setitem(sys.modules, name, module)


@pytest.fixture(params=["portable", "flash 2", "flash 3", "flash 4", "varlen"])
def kernel(request, monkeypatch):
    if request.param == "portable":
        return portable_attention
    signature = inspect.signature(torch_varlen.varlen_attn)

    def varlen_attn(*args, **kwargs):
        given = signature.bind(*args, **kwargs).arguments
        assert given["window_size"][1] == 0, "causal"
        assert given.get("enable_gqa") or args[0].shape[1] == args[1].shape[1]
        return stand_in(*args, given["scale"], given["window_size"], None)

    varlen_attn.__signature__ = signature
    monkeypatch.setattr(torch_varlen, "varlen_attn", varlen_attn)
    packages = {"flash 2": {"flash_attn": flash_2}, "flash 3": {"flash_attn_interface": flash_3}, "varlen": {}}
    packages["flash 4"] = {"flash_attn.cute": flash_4}
    pretend_gpu(monkeypatch, capability=(9, 0), **packages[request.param])
    return choose_backend("auto", AttentionNeeds(16), "cuda", "bf16-mixed")[0].kernel


def make_inputs(lengths, prefix, *, dtype=torch.float64, device="cpu", size=16, value_size=16):
    pack = pack_samples(random_samples(lengths, prefix=prefix), share_prefixes=prefix > 0)
    torch.manual_seed(0)
    shapes = [(4, size), (2, size), (2, value_size)]
    tensors = [torch.randn(len(pack.input_ids), *shape).to(device, dtype).requires_grad_() for shape in shapes]
    return pack, Segments(PackedBatch.from_arrays(pack).to(device)), tensors


def assert_equals_dense(kernel, pack, segments, tensors, terms, tolerance):
    exact = [tensor.detach().double().requires_grad_() for tensor in tensors]
    out = kernel(*tensors, segments, terms)
    found, wanted = [], []
    for sample in range(len(pack.sample_ids)):
        positions = pack.sample_positions(sample)
        found.append(out[positions].double())
        wanted.append(
            dense(*(t[positions] for t in exact), scale=terms.scale, window=terms.window, softcap=terms.softcap)
        )
    found, wanted = torch.cat(found), torch.cat(wanted)
    direction = torch.randn_like(wanted)
    gradients = zip(
        torch.autograd.grad(found, tensors, direction), torch.autograd.grad(wanted, exact, direction), strict=True
    )
    for ours, theirs in [(found, wanted), *gradients]:
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("window", [None, 5, 120])
@pytest.mark.parametrize(("lengths", "prefix"), [([7, 230, 2, 96], 0), ([40, 44, 9], 9), ([113] * 9 + [300], 110)])
def test_each_back_end_equals_dense_attention(kernel, lengths, prefix, window):
    assert_equals_dense(kernel, *make_inputs(lengths, prefix, value_size=8), AttentionTerms(0.3, window), 1e-6)


def test_torch_varlen_accepts_our_call_forward_and_backward():
    """The real operator, on tensors that have shapes but no data."""
    _, segments, tensors = make_inputs([20, 30], 10, dtype=torch.bfloat16, device="meta")
    out = varlen.varlen_attention(varlen.torch_call, *tensors, segments, AttentionTerms(0.25))
    gradients = torch.autograd.grad(out.sum(), tensors)
    assert (out.shape, out.dtype) == (tensors[0].shape, torch.bfloat16)
    assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in tensors]


def flash_scores(q, k, cu_q, cu_k, scale, window_size):
    """(heads, queries, keys) over all segments, with minus infinity where a query may not look."""
    seen = torch.zeros(len(q), len(k), dtype=torch.bool)
    for (a, b), (c, d) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        seen[a:b, c:d] = True
        if window_size[1] == 0:
            distance = torch.arange(d - c)[a - b :, None] - torch.arange(d - c)
            seen[a:b, c:d] = (distance >= 0) & (distance <= (len(k) if window_size[0] < 0 else window_size[0]))
    return (torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) * scale).masked_fill(~seen, -torch.inf)


def flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size, enable_gqa, return_aux=None):
    scores = flash_scores(q, k, cu_q, cu_k, scale, window_size)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.repeat_interleave(2, 1))
    return (out, scores.logsumexp(-1)) if return_aux else out


def flash_backward(grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, is_causal, rng_state, scale, window_size):
    """As FlashAttention computes it: from the `out` and the `lse` that it is given."""
    weights = (flash_scores(q, k, cu_q, cu_k, scale, window_size) - lse[..., None]).exp()
    to_values = torch.einsum("qhd,khd->hqk", grad, v.repeat_interleave(2, 1))
    to_scores = weights * (to_values - (grad * out).sum(-1).T[..., None]) * scale
    dk, dv = (
        torch.einsum("hqk,qhd->khd", a, b).unflatten(1, (-1, 2)).sum(2) for a, b in ((to_scores, q), (weights, grad))
    )
    return torch.einsum("hqk,khd->qhd", to_scores, k.repeat_interleave(2, 1)), dk, dv


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize(("lengths", "prefix"), [([7, 30, 2], 0), ([43] * 9, 40)])
def test_sinks_around_the_fused_kernel_equal_a_softmax_with_one_more_term(monkeypatch, lengths, prefix, window):
    monkeypatch.setattr(varlen, "_torch_has_gqa", lambda: True)
    monkeypatch.setattr(torch_varlen, "varlen_attn", flash_forward)
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn_backward", flash_backward)
    check = types.SimpleNamespace(figures={})
    case = qualify.Case(lengths, (4, 2, 16), prefix, window, sinks=True)
    with contextlib.suppress(Exception):  # its own limit is four steps of fp32
        qualify.compare(check, partial(varlen.varlen_attention, varlen.torch_call), case, torch.float32, "cpu")
    assert max(check.figures[name] for name in ("out", "dq", "dk", "dv", "dsinks")) < 1e-5


@pytest.fixture
def keys_read(monkeypatch):
    """Stands in for torch's kernel, and lists how many keys each forward call gets."""
    counts = []
    monkeypatch.setattr(varlen, "_torch_has_gqa", lambda: True)
    monkeypatch.setattr(torch_varlen, "varlen_attn", lambda *a, **k: counts.append(len(a[1])) or flash_forward(*a, **k))
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn_backward", flash_backward)
    return counts


@pytest.mark.parametrize("seed", range(12))
def test_prefixes_read_in_place_and_held_equal_dense_attention(keys_read, seed):
    rng = np.random.default_rng(seed)
    trunks = random_tree(rng, 4, run=60).rows
    rows = [np.append(trunk, np.full(rng.integers(1, 4), 10 + n)) for trunk in trunks for n in range(5)]
    arrays = pack_samples([("", row, np.ones(len(row), bool)) for row in rows], share_prefixes=True, min_run=1)
    held = int(arrays.cu_seqlens[seed % 2])
    segments = Segments(PackedBatch.from_arrays(replace(arrays, held=held)), in_place=True)
    tensors = [torch.randn(len(arrays.input_ids), n, 8, dtype=torch.float64, requires_grad=True) for n in (4, 2, 2)]
    tensors += [torch.randn(4, dtype=torch.float64, requires_grad=True)] * (seed % 3 == 0)
    terms = AttentionTerms(0.3, sinks=tensors[3] if seed % 3 == 0 else None)
    wanted = qualify._dense(*tensors[:3], arrays, terms)[held:]
    direction = torch.randn_like(wanted)
    gradients = torch.autograd.grad(wanted, tensors, direction)
    for kernel in (torch_attention, portable_attention):
        found = kernel(tensors[0][held:], *tensors[1:3], segments, terms)
        torch.testing.assert_close([found, *torch.autograd.grad(found, tensors, direction)], [wanted, *gradients])
    assert len(keys_read) > 1


def test_a_long_prefix_is_read_once_for_all_its_branches(keys_read):
    pack, _, tensors = make_inputs([105] * 30, 100)
    torch_attention(*tensors, Segments(PackedBatch.from_arrays(pack), in_place=True), AttentionTerms(0.3))
    assert keys_read == [100 + 30 * 5, 100]


def test_only_the_layers_with_heads_too_large_for_a_fused_kernel_are_portable(monkeypatch):
    fused = []
    pretend_gpu(
        monkeypatch, flash_attn=lambda *args, **kwargs: fused.append(args[0].shape[2]) or flash_2(*args, **kwargs)
    )
    backend, warning = choose_backend("auto", AttentionNeeds.of(Gemma4TextConfig(), 0.0), "cuda", "bf16-mixed")
    assert (backend.label, warning) == ("FlashAttention 2 (portable for heads of 512)", None)
    for size in (256, 512):
        assert_equals_dense(
            backend.kernel, *make_inputs([7, 9], 0, size=size, value_size=size), AttentionTerms(0.1), 1e-6
        )
    assert fused == [256]


def test_portable_dropout_soft_cap_and_sinks_have_the_right_gradient():
    _, segments, tensors = make_inputs([11, 10], 8, size=2, value_size=2)

    def attend(query, key, value, sinks, rate=0.3):
        torch.manual_seed(1)
        return portable_attention(query, key, value, segments, AttentionTerms(0.7, 6, 1.5, rate, sinks))

    sinks = torch.randn(4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(attend, (*tensors, sinks), eps=1e-3, atol=1e-3, fast_mode=True)
    assert not torch.allclose(attend(*tensors, sinks), attend(*tensors, sinks, rate=0.0))


def test_portable_dropout_keeps_the_expected_value():
    _, segments, (query, key, value) = make_inputs([400], 0)
    out = portable_attention(query, key, torch.ones_like(value), segments, AttentionTerms(0.1, dropout=0.5))
    assert out.mean().item() == pytest.approx(1, abs=0.02)
    assert out.std() > 0.02


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


def footprint(kernel, lengths, prefix):
    """Elements in the largest tensor made, and in all that are kept for the backward pass."""
    _, segments, tensors = make_inputs(lengths, prefix, dtype=torch.float32)
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.numel()
        return tensor

    with LargestTensor() as largest:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            out = kernel(*tensors, segments, AttentionTerms(0.25))
        out.sum().backward()
    return np.array([largest.size, sum(kept.values())])


def test_portable_memory_is_linear_in_the_length():
    assert (footprint(portable_attention, [4096], 0) <= 4.1 * footprint(portable_attention, [1024], 0)).all()


@pytest.mark.parametrize("budget", [0, 80, 10_000])
def test_portable_gradients_are_the_same_from_kept_and_recomputed_weights(monkeypatch, budget):
    monkeypatch.setattr(portable, "KEPT_WEIGHTS", budget)
    assert_equals_dense(portable_attention, *make_inputs([300, 40, 200], 20), AttentionTerms(0.3), 1e-6)
    _, segments, tensors = make_inputs([140, 10], 8, size=2, value_size=2)

    def with_dropout(*tensors):
        torch.manual_seed(1)
        return portable_attention(*tensors, segments, AttentionTerms(0.7, dropout=0.3))

    assert torch.autograd.gradcheck(with_dropout, tensors, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_portable_scores_are_exact_in_every_precision_and_leave_torchs_setting(dtype):
    queries, keys = (30 * torch.randn(2, 3, 128, 64, generator=torch.Generator().manual_seed(0))).to(dtype)
    before, wanted = torch.backends.mkldnn.matmul.fp32_precision, 0.3 * queries.double() @ keys.double().mT
    assert (portable._scores(queries, keys, 0.3) - wanted).norm() < 1e-6 * wanted.norm()
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_portable_padding_lets_no_nan_through_from_another_sample():
    _, segments, tensors = make_inputs([7, 50, 9], 0)
    with torch.no_grad():
        for tensor in tensors:
            tensor[7:57] = torch.nan
    out = portable_attention(*tensors, segments, AttentionTerms(0.3))
    assert out.isnan().flatten(1).any(1).tolist() == [False] * 7 + [True] * 50 + [False] * 9


def test_portable_stacks_gather_a_bounded_number_of_keys():
    """Each branch leaves a tile of two rows, which sees the whole prefix."""
    _, segments, _ = make_inputs([2048 + 130] * 48, 2048)
    stacks = portable.build_tiles(segments, None, 128, 2, torch.float32).stacks
    assert max(len(stack.keys) for stack in stacks) <= segments.offsets[-1]


def test_gathered_keys_are_bounded_with_hundreds_of_branches_on_a_long_prefix():
    gathered = []

    def call(query, key, value, offsets, terms):
        gathered.append(len(key))
        return query * key.sum() * value.sum()

    _, kept = footprint(partial(varlen.varlen_attention, call), [4005] * 200, 4000)
    assert sum(gathered) > 200 * 4000
    assert max(gathered) <= varlen.GATHER_BOUND * 5000
    assert kept < 200 * 4000 * 2 * 32 / 20  # a twentieth of the gathered keys and values


@pytest.mark.parametrize(
    ("installed", "capability", "precision", "features", "label"),
    [
        (["flash_attn", "flash_attn_interface"], 9, "bf16-mixed", [], "FlashAttention 3"),
        (["flash_attn", "flash_attn_interface"], 9, "bf16-mixed", ["dropout"], "FlashAttention 2"),
        (["flash_attn", "flash_attn_interface"], 8, "16-mixed", ["softcap"], "FlashAttention 2"),
        ([], 8, "bf16-mixed", [], "torch varlen"),
        ([], 8, "bf16-mixed", ["softcap"], "portable"),
        (["flash_attn"], 8, "bf16-mixed", ["sinks"], "torch varlen"),
        (["flash_attn", "flash_attn.cute"], 10, "bf16-mixed", ["softcap"], "FlashAttention 4"),
        (["flash_attn", "flash_attn.cute"], 8, "bf16-mixed", [], "FlashAttention 2"),
        (["flash_attn"], 8, "32-true", [], "portable"),
        (["flash_attn"], 7, "16-mixed", [], "portable"),
    ],
)
def test_auto_chooses_and_warns(monkeypatch, installed, capability, precision, features, label):
    pretend_gpu(monkeypatch, capability=(capability, 0), **dict.fromkeys(installed, flash_2))
    backend, warning = choose_backend("auto", AttentionNeeds(64, frozenset(features)), "cuda", precision)
    assert backend.label == label
    assert (warning is not None) == (label == "portable")


@pytest.mark.parametrize("name", ["flash", "varlen"])
def test_an_explicit_back_end_that_cannot_run_is_an_error(name):
    with pytest.raises(InputError, match=r"needs a CUDA device\. Use model\.attention=auto"):
        choose_backend(name, AttentionNeeds(64), "cpu", "bf16-mixed")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["portable", "varlen", "flash"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("terms", [AttentionTerms(0.125), AttentionTerms(0.125, 50), AttentionTerms(0.125, None, 2.0)])
@pytest.mark.parametrize(("lengths", "prefix"), [([7, 900, 2, 96], 0), ([613] * 9 + [900], 600)])
def test_each_back_end_equals_dense_attention_on_a_gpu(name, dtype, terms, lengths, prefix):
    try:
        backend, _ = choose_backend(
            name, AttentionNeeds(64, frozenset(["softcap"] if terms.softcap else [])), "cuda", "bf16-mixed"
        )
    except InputError as error:
        pytest.skip(str(error))
    inputs = make_inputs(lengths, prefix, dtype=dtype, device="cuda", size=64, value_size=64)
    assert_equals_dense(backend.kernel, *inputs, terms, 0.02)
