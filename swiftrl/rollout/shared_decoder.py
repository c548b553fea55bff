"""Decoding for the shared-prefix families: a prompt is run once, and new groups take the place of finished ones."""

from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, count

import torch
from torch import Tensor

from swiftrl.groups import Group, Prompt
from swiftrl.models.backbone import Backbone
from swiftrl.models.forward.attention import AttentionLayout
from swiftrl.models.forward.batching import TokenBudget, micro_batches
from swiftrl.models.forward.shared_prefix import Packing, TokenRow, run_decoder
from swiftrl.models.forward.vision_features import on_host
from swiftrl.rollout.drafts import Draft
from swiftrl.rollout.kv_cache import KvCache, Place, Prefill, Reading
from swiftrl.rollout.merged_lora import DecodingLinear
from swiftrl.rollout.replies import Replies
from swiftrl.rollout.step_graph import StepGraph
from swiftrl.rollout.token_sampler import TokenSampler

# A step that reads observations costs more than one that does not, so replies are gathered over this many.
_STEPS_BETWEEN_REPLIES = 4


@dataclass
class _Row:
    draft: Draft
    position: int
    """Of the next token that it gives the model."""
    held: int = 0
    """Its tokens in the cache, sampled and observed."""


class SharedDecoder:
    def __init__(
        self, backbone: Backbone, token_sampler: TokenSampler, budget: TokenBudget, graph: StepGraph | None = None
    ) -> None:
        assert backbone.family is not None
        self.backbone, self.family, self.token_sampler, self.budget = backbone, backbone.family, token_sampler, budget
        self.cache = KvCache(token_sampler.sampling.samples, backbone.compute_device)
        self.graph = graph
        self.slots: list[list[_Row]] = []
        self._featured: dict[Hashable, Prompt] = {}
        layer = backbone.model.get_output_embeddings()
        self.output_layer = DecodingLinear(layer.weight, layer.bias, backbone.compute_dtype)

    def decode(self, groups: Sequence[Group], drafts: Sequence[list[Draft]], capacity: int, replies: Replies) -> None:
        """Fill each group's drafts, with at most `capacity` groups in the cache."""
        # Longest first: prompts that share the cache are then of like length, and running out of memory comes early.
        pairs = sorted(zip(groups, drafts, strict=True), key=lambda pair: -len(pair[0].prompt))
        waiting = deque((group, own) for group, own in pairs if not all(draft.done for draft in own))
        for step in count():
            if step % _STEPS_BETWEEN_REPLIES == 0 or not self._has_work():
                replies.collect()
            live = [index for index, slot in enumerate(self.slots) if not all(row.draft.done for row in slot)]
            if not live and not waiting:
                return
            places = min(len(waiting), capacity - len(live))
            # Moving slots copies the cache, so it waits until a quarter of them are idle, or nothing else can be done.
            if 4 * len(live) <= 3 * len(self.slots) or (places and not self._has_work()):
                self.cache.keep(live)
                self.slots = [self.slots[index] for index in live]
                if places:
                    self._admit([waiting.popleft() for _ in range(places)])
                    continue
            if self._has_work():
                self._step()
            else:
                replies.wait_for_one()

    def _has_work(self) -> bool:
        return any(row.draft.ready for slot in self.slots for row in slot)

    def _admit(self, newcomers: Sequence[tuple[Group, list[Draft]]]) -> None:
        backbone, device, prefills = self.backbone, self.backbone.compute_device, []
        prompts = [replace(group, responses=()) for group, _ in newcomers]
        for batch in micro_batches(prompts, self.budget, shared=True, split=False):
            packing = Packing(backbone.model, self.family, batch.groups, with_last_token=False)
            places, starts = zip(*(packing.prompts[group.prompt.signature] for group in batch.groups), strict=True)
            prefills.append(Prefill(packing.layout(packing.segments, device), places))
            states = self._states(packing, prefills[-1])
            slots = [
                [_Row(draft, start) for draft in newcomers[owner][1]]
                for owner, start in zip(batch.owners, starts, strict=True)
            ]
            self._begin(slots, states[[int(place[-1]) for place in places]])
            self.slots += slots
        self.cache.add(prefills)

    def _begin(self, slots: Sequence[list[_Row]], states: Tensor) -> None:
        """Draw the tokens that follow each slot's prompt directly, from its last state."""
        fresh = {
            row.draft: index
            for index, slot in enumerate(slots)
            for row in slot
            if not row.draft.ids and not row.draft.observations
        }
        if fresh:
            owners = torch.tensor(list(fresh.values())).to(states.device, non_blocking=True)
            self.token_sampler.draw(self._logits(states).index_select(0, owners), list(fresh))

    def _step(self) -> None:
        """One forward, and a token for each response that is not waiting."""
        writing: dict[Place, _Row] = {}
        reading: dict[Place, _Row] = {}
        for index, slot in enumerate(self.slots):
            for sample, row in enumerate(slot):
                if (draft := row.draft).ready:
                    (writing if len(draft.ids) > draft.turn_start else reading)[index, sample, row.held] = row
        if reading:
            self._step_with_readers(writing, reading)
            return
        tokens = self._last_tokens(writing.values(), len(writing))
        if self.graph is not None and self.graph.usable:
            logits = self._by_graph(self.graph, list(writing), tokens)
        else:
            self.cache.aim(list(writing))
            logits = self._logits(self._states(tokens, self.cache))
        self.token_sampler.draw(logits, [row.draft for row in writing.values()])

    def _by_graph(self, graph: StepGraph, places: list[Place], tokens: TokenRow) -> Tensor:
        """A graph has one shape: it looks at all the room, and the last row runs again for each idle one."""
        cache, size = self.cache, len(self.slots) * self.cache.samples
        cache.reserve(1 + max(held for _, _, held in places))
        columns = torch.vstack([torch.tensor(places).T, tokens.ids, tokens.positions])

        def step(inputs: Tensor) -> Tensor:
            cache.point(inputs[:3], cache.room)
            row = TokenRow(self.backbone.model, self.family, size)
            row.ids, row.positions = inputs[3], inputs[4:].view_as(row.positions)
            return self._logits(self._states(row, cache))

        padded = columns.index_select(1, torch.arange(size).clamp(max=len(places) - 1))
        return graph.run(step, padded, cache.shape)[: len(places)]

    def _step_with_readers(self, writing: Mapping[Place, _Row], reading: Mapping[Place, _Row]) -> None:
        """A reader gives the model all that the cache lacks. Those beyond the token budget wait for the next step."""
        device, readers = self.backbone.compute_device, list(reading.values())
        for row in readers:
            self._add_features(row.draft)
        unread = [list(row.draft.pieces(row.held)) for row in readers]
        lengths = [sum(map(len, pieces)) for pieces in unread]
        ends = list(accumulate(lengths, initial=len(writing)))[1:]
        taken = max(1, bisect_right(ends, self.budget.target))
        tokens = self._last_tokens(writing.values(), ends[taken - 1])
        for row, pieces, length, end in zip(readers[:taken], unread, lengths, ends, strict=False):
            row.position = tokens.write(torch.arange(end - length, end), pieces, row.position)
            row.held += length
        layout_of = partial(tokens.layout, device=device, first=len(writing))
        states = self._states(
            tokens, Reading(self.cache, list(writing), list(reading)[:taken], lengths[:taken], layout_of)
        )
        last = torch.tensor([*range(len(writing)), *(end - 1 for end in ends[:taken])]).to(device, non_blocking=True)
        drafts = [row.draft for row in (*writing.values(), *readers[:taken])]
        self.token_sampler.draw(self._logits(states.index_select(0, last)), drafts)

    def _add_features(self, draft: Draft) -> None:
        """A frozen tower's, for the newest observation, which takes them on to the update."""
        backbone, seen = self.backbone, draft.observations[-1] if draft.observations else None
        if seen and seen.content.images and seen.content.features is None and backbone.shares_features:
            if (signature := seen.content.signature) not in self._featured:
                # Alone, so that their rounding does not depend on which replies came together.
                (found,) = self.family.encode_images(backbone.model, [seen.content], backbone.compute_device)
                self._featured[signature] = replace(seen.content, features=on_host(found))
            draft.observations[-1] = replace(seen, content=self._featured[signature])

    def _last_tokens(self, rows: Collection[_Row], size: int) -> TokenRow:
        """A row of `size` tokens that begins with theirs. From here on they count as held."""
        tokens = TokenRow(self.backbone.model, self.family, size)
        tokens.ids[: len(rows)] = torch.tensor([row.draft.ids[-1] for row in rows])
        tokens.positions[..., : len(rows)] = torch.tensor([row.position for row in rows])
        for row in rows:
            row.position += 1
            row.held += 1
        return tokens

    def _states(self, tokens: TokenRow, layout: AttentionLayout) -> Tensor:
        backbone = self.backbone
        return run_decoder(tokens, layout, backbone.compute_device, backbone.shares_features).last_hidden_state[0]

    def _logits(self, states: Tensor) -> Tensor:
        return self.backbone.distribution.logits(self.output_layer(states.to(self.backbone.compute_dtype)))
