from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import varlen

from swiftrl.models.forward.attention import AttentionOptions, Segment, TreeLayout, buckets, cascade, tree_layout
from swiftrl.models.forward.attention.buckets import Bucketed
from swiftrl.models.forward.attention.recurrence import Recurrence
from swiftrl.models.forward.attention.tree_layout import Spans
from swiftrl.models.forward.attention.variable_length import VariableLength, variable_length_agrees
from tests.training import assert_close

CPU = torch.device("cpu")
lengths = st.integers(1, 6) | st.integers(40, 90)
examples = settings(derandomize=True, database=None, deadline=None, max_examples=40)


@st.composite
def trees(draw):
    """Segments that go on from anywhere in an earlier one, or from nothing."""
    segments, end = [], 0
    for length in draw(st.lists(lengths, min_size=1, max_size=7)):
        parent = draw(st.sampled_from([None, *segments, *segments]))
        if parent is not None and draw(st.booleans()):
            parent = Segment(parent.own[: draw(st.integers(1, len(parent.own)))], parent.parent)
        segments.append(Segment(range(end, end := end + length), parent))
    return segments


def segments_of(shape):
    segments, end = [], 0
    for prompt, responses in shape:
        segments.append(prefix := Segment(range(end, end := end + prompt)))
        for length in responses:
            segments.append(Segment(range(end, end + length), prefix))
            end += length
    return segments


def masked_attention(query, key, value, visible, scale, softcap=None, sinks=None):
    key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).exp() * visible
    total = scores.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", scores / total, value)


def flash_attention(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size, enable_gqa=True):
    """What FlashAttention documents: with fewer queries than keys, the mask is aligned to the lower right."""
    assert (window_size[1], enable_gqa, cu_seq_q.dtype, cu_seq_k.dtype) == (0, True, torch.int32, torch.int32)
    assert (max_q, max_k) == (cu_seq_q.diff().max(), cu_seq_k.diff().max())
    assert (cu_seq_q[-1], cu_seq_k[-1]) == (len(query), len(key))
    outputs = []
    for (a, b), (c, d) in zip(pairwise(cu_seq_q.tolist()), pairwise(cu_seq_k.tolist()), strict=True):
        visible = torch.ones(b - a, d - c, dtype=torch.bool).tril(offset := (d - c) - (b - a))
        visible = visible.triu(offset - window_size[0]) if window_size[0] >= 0 else visible
        outputs.append(masked_attention(query[a:b], key[c:d], value[c:d], visible, scale))
    return torch.cat(outputs)


def attend(segments, states, options, way, spans=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(varlen, "varlen_attn", flash_attention)
        patch.setattr(tree_layout, "variable_length_works", lambda *_: way == "flash")
        patch.setattr(cascade, "_LEAST_PREFIX", 0 if way == "cascade" else torch.inf)
        # So that segments of these lengths are cut.
        patch.setattr(buckets, "_LEAST_RUN", 16)
        patch.setattr(buckets, "_MOST_PAIRS", 2048)
        return TreeLayout(segments, CPU, spans).attend(0, *states, options)


@pytest.mark.parametrize("way", ["sdpa", "flash", "cascade", "spelled out"])
@examples
@given(segments=trees(), window=st.sampled_from([None, 1, 3, 50]), spans=st.sampled_from([None, "windowed", "all"]))
def test_attention_equals_a_dense_mask(way, segments, window, spans):
    torch.manual_seed(0)
    tokens = segments[-1].own.stop
    inside = (torch.rand(tokens) < 0.7) & (torch.arange(tokens) > 0) if spans else torch.zeros(tokens, dtype=torch.bool)
    visible = torch.zeros(tokens, tokens, dtype=torch.bool)
    for segment in segments:
        path = segment.path()
        for index, place in enumerate(segment.own, segment.prefix()):
            stop = index + 1
            while inside[place] and (window or spans == "all") and stop < len(path) and inside[path[stop]]:
                stop += 1
            visible[place, path[max(0, index + 1 - (window or tokens)) : stop]] = True
    states = [torch.randn(tokens, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    extras = {"softcap": 0.7, "sinks": torch.randn(4, requires_grad=True)} if way == "spelled out" else {}
    spans = Spans(inside, spans == "windowed") if inside.any() else None
    found = attend(segments, states, AttentionOptions(0.3, window, **extras), way, spans)
    expected, weights = masked_attention(*states, visible, 0.3, **extras), torch.randn(tokens, 4, 8) / 4
    assert_close(found, expected)
    leaves = [*states, extras["sinks"]] if extras else states
    assert_close(torch.autograd.grad(found, leaves, weights), torch.autograd.grad(expected, leaves, weights))


def decaying_sum(rows, before):
    state, outputs = before.get(("state", 0), torch.zeros(len(rows), 2)), []
    for token in rows.unbind(1):
        outputs.append(state := 0.9 * state + token)
    return torch.stack(outputs, 1), {("state", 0): state}


@examples
@given(segments=trees(), wanted=st.lists(st.integers(0, 500), max_size=3))
def test_a_recurrence_over_a_tree_equals_one_over_each_path(segments, wanted):
    def mixer(rows, before):
        assert rows.shape[1] > 1 or wanted, "a lone token's kernel has no backward pass"
        return decaying_sum(rows, before)

    torch.manual_seed(0)
    states = torch.randn(segments[-1].own.stop, 2, requires_grad=True)
    wanted = [place % len(states) for place in wanted]
    found, kept = Recurrence(segments, CPU, wanted)(mixer, states)
    expected = torch.cat([decaying_sum(states[s.path()][None], {})[0][0, s.prefix() :] for s in segments])
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(side.sin().mean(), states) for side in (found, expected)))
    assert_close(kept.get(("state", 0), expected[:0]), expected[wanted])


def test_calls_do_not_grow_with_the_number_of_like_groups():
    def calls(groups):
        segments, made = segments_of([(50, [16] * 8)] * groups), []
        Recurrence(segments, CPU)(lambda *given: made.append(1) or decaying_sum(*given), torch.zeros(178 * groups, 2))
        return len(Bucketed(segments, None, True, CPU, torch.float32).buckets), len(made)

    assert calls(1) == calls(12) == (2, 2)


def test_a_window_makes_the_work_linear_in_the_length():
    def pairs(tokens):
        layout = Bucketed(segments_of([(tokens, [])]), 128, True, CPU, torch.float32)
        return sum(bucket.queries.numel() * bucket.keys.shape[1] for bucket in layout.buckets)

    assert pairs(8192) < 2.1 * pairs(4096)


@pytest.mark.parametrize("options", [AttentionOptions(), AttentionOptions(softcap=5.0)])
def test_the_copies_of_a_prompts_keys_are_not_kept_for_the_backward_pass(options):
    segments, kept = segments_of([(200, [4] * 16)]), {}
    states = [torch.randn(segments[-1].own.stop, 2, 8, requires_grad=True) for _ in range(3)]

    def keep(tensor):
        kept[tensor.data_ptr()] = tensor.numel() * tensor.is_floating_point()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        TreeLayout(segments, CPU).attend(0, *states, options)
    assert 0 < sum(kept.values()) <= sum(tensor.numel() for tensor in states)


def test_all_that_follows_a_long_start_attends_to_it_in_one_call():
    segments, end = [start := Segment(range(1000))], 1000
    for _ in range(3):
        segments.append(question := Segment(range(end, end := end + 20), start))
        segments += [Segment(range(end, end := end + 9), question) for _ in range(2)]
    assert cascade.cascade_suits(segments, CPU, torch.float32)
    shared = [(block.queries, block.keys) for block in cascade.Cascade(segments).blocks if not block.causal]
    assert shared[0] == (slice(1000, end), slice(0, 1000)) and len(shared) == 1 + 3


@pytest.mark.parametrize(("gradient", "further", "usable"), [(1.0, 0, True), (0.5, 0, False), (1.0, 1, False)], ids=str)
def test_the_probe_allows_for_bfloat16_and_finds_a_wrong_gradient_or_window(monkeypatch, gradient, further, usable):
    def kernel(query, key, value, *sizes, scale, window_size, **options):
        states, reach = (query.float(), key.float(), value.float()), (window_size[0] + further, 0)
        exact = flash_attention(*states, *sizes, scale=64**-0.5, window_size=reach, **options)
        return exact.detach().lerp(exact, gradient).bfloat16()

    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    with torch.no_grad():
        assert variable_length_agrees(CPU, torch.bfloat16, 64, 3) == usable


def test_the_installed_torch_takes_the_kernels_arguments():
    """On the meta device torch's own function runs up to the kernel, and back."""
    meta = torch.device("meta")
    states = [torch.empty(9, heads, 8, device=meta, requires_grad=True) for heads in (4, 2, 2)]
    output = VariableLength(segments_of([(4, [2, 3])]), 3, meta).attend(*states, AttentionOptions(0.3))
    gradients = torch.autograd.grad(output.sum(), states)
    assert [part.shape for part in (output, *gradients)] == [part.shape for part in (states[0], *states)]
