"""Keys and values for decoding, with a prompt's held once for all its responses, and recurrent layers' states."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from swiftrl.models.families import join_padded
from swiftrl.models.forward.attention import AttentionOptions, Segment, TreeLayout
from swiftrl.models.forward.attention.mixers import Mixer, State
from swiftrl.models.forward.attention.recurrence import Recurrence, Run, Runs, joined, output_index, selected

# The room for a response grows by as much as it has, within these bounds.
_LEAST_GROWTH, _MOST_GROWTH = 16, 64

Place = tuple[int, int, int]
"""A response's slot, its sample number, and how many tokens the cache holds for it after the prompt."""


class Prefill:
    """A layout that does as `inner` does, and keeps each layer's keys and values, or state, for each of `prompts`."""

    def __init__(self, inner: TreeLayout, prompts: Sequence[Tensor]) -> None:
        self.inner, self.prompts = inner, prompts
        self.index = pad_sequence(list(prompts), batch_first=True).to(inner.device, non_blocking=True)
        self.layers: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self.states: dict[Hashable, State] = {}

    def attend(self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        def by_prompt(states: Tensor) -> Tensor:
            return states[self.index].transpose(1, 2).contiguous()

        self.layers[layer] = (by_prompt(key.float()), by_prompt(value))
        return self.inner.attend(layer, query, key, value, options)

    def recur(self, layer: Hashable, mixer: Mixer, states: Tensor) -> Tensor:
        output, self.states[layer] = self._recurrence(mixer, states)
        return output

    @cached_property
    def _recurrence(self) -> Recurrence:
        return Recurrence(self.inner.segments, self.inner.device, [int(places[-1]) for places in self.prompts])


@dataclass
class _Layer:
    """Keys are float32: in bfloat16 the large attention logits of some models lose too many digits."""

    prompt_keys: Tensor
    """[groups, key heads, prompt tokens, head size]"""
    prompt_values: Tensor
    own_keys: Tensor
    """[groups, key heads, samples, tokens after the prompt, head size]"""
    own_values: Tensor


class _Indices(NamedTuple):
    """Between a step's [rows, key heads] and the cache's cells, [groups, key heads, samples]. Both are flattened."""

    rows: Tensor
    """For each cell. One that is not in the step takes the first row's query, and nothing reads its result."""
    cells: Tensor
    tokens: Tensor
    """Where each row's new key goes among all the cells' tokens."""
    hidden: Tensor
    """[groups, 1, samples, 1, keys]"""


class KvCache:
    """The layout of a decoding step. Each group has a slot, and each live response is one token of the row."""

    def __init__(self, samples: int, device: torch.device) -> None:
        self.samples, self.device = samples, device
        self.layers: dict[Hashable, _Layer] = {}
        self.states: dict[Hashable, State] = {}
        """With a row for each sample of each slot."""
        self.prompt_lengths: list[int] = []
        self._fillings = 0

    @property
    def room(self) -> int:
        """For tokens after each prompt."""
        return next(iter(self.layers.values())).own_keys.shape[3]

    @property
    def shape(self) -> Hashable:
        """It changes whenever the tensors move."""
        return self._fillings, self.room

    def keep(self, slots: list[int]) -> None:
        """Drop the other slots; these are numbered again from 0."""
        self.prompt_lengths = [self.prompt_lengths[slot] for slot in slots]
        width = max(self.prompt_lengths, default=0)
        kept = torch.tensor(slots, dtype=torch.int64).to(self.device, non_blocking=True)
        for index, old in self.layers.items():
            prompt = (old.prompt_keys[kept, :, :width], old.prompt_values[kept, :, :width])
            self.layers[index] = _Layer(*prompt, old.own_keys[kept], old.own_values[kept])
        rows = (kept[:, None] * self.samples + torch.arange(self.samples, device=self.device)).flatten()
        for index, state in self.states.items():
            self.states[index] = selected(state, rows)
        self._note_prompts()

    def add(self, prefills: Sequence[Prefill]) -> None:
        self.prompt_lengths += [len(prompt) for prefill in prefills for prompt in prefill.prompts]
        for index in list(prefills[0].layers):
            parts = [prefill.layers.pop(index) for prefill in prefills]
            new = [(k, v, *(t.new_zeros(*t.shape[:2], self.samples, 0, t.shape[3]) for t in (k, v))) for k, v in parts]
            old = [tuple(vars(self.layers[index]).values())] if index in self.layers else []
            self.layers[index] = _Layer(*map(join_padded, zip(*old, *new, strict=True)))
        for index in list(prefills[0].states):
            state = joined([prefill.states.pop(index) for prefill in prefills])
            state = {name: part.repeat_interleave(self.samples, dim=0) for name, part in state.items()}
            self.states[index] = joined([self.states.get(index, {}), state])
        self._note_prompts()

    def _note_prompts(self) -> None:
        lengths = torch.tensor(self.prompt_lengths, dtype=torch.int64)
        behind = lengths[:, None, None] - torch.arange(max(self.prompt_lengths, default=0))
        self._behind_prompt = behind.to(self.device, non_blocking=True)
        self._fillings += 1

    def reserve(self, tokens: int) -> None:
        """Make room for this many after each prompt."""
        if tokens > (room := self.room):
            growth = max(min(max(room, _LEAST_GROWTH), _MOST_GROWTH), tokens - room)
            for layer in self.layers.values():
                layer.own_keys, layer.own_values = (
                    pad(t, (0, 0, 0, growth)) for t in (layer.own_keys, layer.own_values)
                )

    def aim(self, rows: Sequence[Place]) -> None:
        """Set up the next step, which has one token for each of these, in the cache's order."""
        self.reserve(length := 1 + max(held for _, _, held in rows))
        self.point(torch.tensor(rows).T.to(self.device, non_blocking=True), length)

    def point(self, places: Tensor, length: int) -> None:
        """As `aim`, all on the device. `places` is [3, rows], and `length` tokens after each prompt are looked at."""
        (self.slot, self.sample, self.held), self.length, device = places, length, self.device
        self._is_full = len(self.slot) == len(self.prompt_lengths) * self.samples
        self._row_at, held = (places.new_zeros(len(self.prompt_lengths), self.samples) for _ in range(2))
        self._row_at.index_put_((self.slot, self.sample), torch.arange(len(self.slot), device=device))
        held.index_put_((self.slot, self.sample), self.held)
        behind_own = held[:, :, None] - torch.arange(length, device=device)
        behind_prompt = torch.where(self._behind_prompt > 0, self._behind_prompt + held[:, :, None], -1)
        # How far behind each query each key is; negative where there is none.
        self._behind = torch.cat([behind_prompt, behind_own], dim=2)[:, None, :, None]
        self._indices: dict[tuple[int, int | None], _Indices] = {}

    def _indices_for(self, heads: int, window: int | None) -> _Indices:
        if (heads, window) not in self._indices:
            head = torch.arange(heads, device=self.device)
            cells = (self.slot[:, None] * heads + head) * self.samples + self.sample[:, None]
            self._indices[heads, window] = _Indices(
                (self._row_at[:, None] * heads + head[:, None]).flatten(),
                cells.flatten(),
                (cells * self.room + self.held[:, None]).flatten(),
                (self._behind < 0) | (self._behind >= window) if window else self._behind < 0,
            )
        return self._indices[heads, window]

    def attend(self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        cache, (rows, heads, size), length = self.layers[layer], key.shape, self.length
        index = self._indices_for(heads, options.window)
        cache.own_keys.view(-1, size).index_copy_(0, index.tokens, key.flatten(0, 1).float())
        cache.own_values.view(-1, value.shape[2]).index_copy_(0, index.tokens, value.flatten(0, 1))
        own_keys, own_values = (own.flatten(0, 2).narrow(1, 0, length) for own in (cache.own_keys, cache.own_values))
        prompt_keys, prompt_values = cache.prompt_keys.flatten(0, 1), cache.prompt_values.flatten(0, 1)

        # [cells, queries a key head, head size]. A prompt's keys meet the queries of all its samples at once.
        queries = query.reshape(rows * heads, -1, size).index_select(0, index.rows).float()
        queries.mul_(options.scale or size**-0.5)
        (cells, each, _), prompts = queries.shape, len(prompt_keys)
        kind = query.device.type
        with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
            on_prompt = queries.view(prompts, -1, size).bmm(prompt_keys.mT).view(cells, each, -1)
            scores = torch.cat([on_prompt, queries.bmm(own_keys.mT)], dim=-1)
            scores = scores.view(-1, heads, self.samples, each, scores.shape[-1])
            weights = options.weights(scores, index.hidden, (heads, 1, -1, 1)).to(value.dtype).flatten(0, 2)
            on_prompt, on_own = weights.split_with_sizes([on_prompt.shape[-1], length], dim=-1)
            output = on_prompt.reshape(prompts, self.samples * each, -1).bmm(prompt_values).view(cells, each, -1)
            output.baddbmm_(on_own, own_values)
        return output.index_select(0, index.cells).view(rows, heads * each, -1)

    def recur(self, layer: Hashable, mixer: Mixer, states: Tensor) -> Tensor:
        if self._is_full:
            output, self.states[layer] = mixer(states[:, None], self.states[layer])
        else:
            rows = self.slot * self.samples + self.sample
            output, after = mixer(states[:, None], selected(self.states[layer], rows))
            self.store(layer, rows, after)
        return output[:, 0]

    def store(self, layer: Hashable, rows: Tensor, state: State) -> None:
        for name, held in self.states[layer].items():
            held.index_copy_(0, rows, state[name].to(held.dtype))


class Reading:
    """The layout of a step in which `readers` add `lengths` tokens each, after the `rows` that add one."""

    def __init__(
        self,
        cache: KvCache,
        rows: Sequence[Place],
        readers: Sequence[Place],
        lengths: Sequence[int],
        layout_of: Callable[[list[Segment]], TreeLayout],
    ) -> None:
        """`layout_of` gives the layout of the readers' tokens."""
        self.cache, self.rows = cache, len(rows)
        cache.reserve(max(held + length for (_, _, held), length in zip(readers, lengths, strict=True)))
        if rows:
            cache.aim(rows)
        device, slots = cache.device, sorted({slot for slot, _, _ in readers})

        def index(runs: Sequence[tuple[tuple[int, ...], range]]) -> tuple[Tensor, ...]:
            """The coordinates of each token of these runs."""
            sizes = torch.tensor([len(run) for _, run in runs])
            owners = torch.tensor([owner for owner, _ in runs]).repeat_interleave(sizes, dim=0)
            tokens = torch.cat([torch.arange(run.start, run.stop) for _, run in runs])
            return torch.column_stack([owners, tokens]).to(device, non_blocking=True).unbind(1)

        self.new = index([((s, n), range(h, h + length)) for (s, n, h), length in zip(readers, lengths, strict=True)])
        self.own = index([((slot, sample), range(held)) for slot, sample, held in readers])
        self.prompt = index([((slot,), range(cache.prompt_lengths[slot])) for slot in slots])
        # `attend` lays the keys out in this order, with the new ones first, where their queries are.
        sizes = [*lengths, *(held for _, _, held in readers), *(cache.prompt_lengths[slot] for slot in slots)]
        spans = (range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0)))
        new, own = [next(spans) for _ in readers], [next(spans) for _ in readers]
        prompts = {slot: Segment(next(spans)) for slot in slots}
        segments = [Segment(n, Segment(o, prompts[slot])) for n, o, (slot, _, _) in zip(new, own, readers, strict=True)]
        self.inner = layout_of(segments)
        if cache.states:
            runs = [Run(own, s * cache.samples + n, True) for own, (s, n, _) in zip(new, readers, strict=True)]
            self._runs = Runs(runs, device)
            self._output_index = output_index(self._runs.order, device)
            self._state_rows = torch.tensor([run.start for run in self._runs.kept]).to(device, non_blocking=True)

    def recur(self, layer: Hashable, mixer: Mixer, states: Tensor) -> Tensor:
        outputs, after = self._runs(mixer, states[self.rows :], self.cache.states[layer])
        self.cache.store(layer, self._state_rows, joined(after))
        read = torch.cat(outputs).index_select(0, self._output_index)
        return torch.cat([self.cache.recur(layer, mixer, states[: self.rows]), read]) if self.rows else read

    def attend(self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        cache, rows = self.cache.layers[layer], self.rows

        def with_earlier(new: Tensor, own: Tensor, prompt: Tensor) -> Tensor:
            own.movedim(1, 3)[self.new] = new.to(own.dtype)
            earlier = [own.movedim(1, 3)[self.own], prompt.movedim(1, 2)[self.prompt]]
            return torch.cat([new, *(states.to(new.dtype) for states in earlier)])

        keys = with_earlier(key[rows:], cache.own_keys, cache.prompt_keys)
        values = with_earlier(value[rows:], cache.own_values, cache.prompt_values)
        read = self.inner.attend(layer, query[rows:], keys, values, options)
        if not rows:
            return read
        return torch.cat([self.cache.attend(layer, query[:rows], key[:rows], value[:rows], options), read])
