"""Cutting groups into micro-batches that fit a token budget."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from swiftrl.distributed.devices import sizes_for
from swiftrl.groups import Group
from swiftrl.models.forward.token_tree import TokenTree

_LEAST = 256
# Attention copies a common start's keys and values for each segment below it. So many take a token's memory.
_COPIES_A_TOKEN = 16


@dataclass
class TokenBudget:
    """A process's tokens in a micro-batch."""

    limit: int
    """Of `forward_tokens`, less most of a start that prompts share. A group above this is split, where it may be."""
    target: int
    """Groups are put together up to this, not counting what they share."""

    @classmethod
    def fitting(cls, room: float, device: torch.device) -> "TokenBudget":
        """Where `room` tokens would fill the memory. A power of two, so that it seldom differs between runs."""
        sizes = sizes_for(device)
        limit = min(1 << (max(_LEAST, int(0.6 * room)).bit_length() - 1), sizes.micro_batch_limit)
        return cls(limit, min(limit, sizes.micro_batch_target))

    def without_gradient(self) -> "TokenBudget":
        """For a forward that keeps no activations, and so can take more groups at once."""
        return TokenBudget(self.limit, min(self.limit, 2 * self.target))

    def times(self, processes: int) -> "TokenBudget":
        """For micro-batches whose tokens this many share."""
        return TokenBudget(self.limit * processes, self.target * processes)

    def set(self, other: "TokenBudget") -> None:
        """In place, since all of a run's passes share one budget."""
        self.limit, self.target = other.limit, other.target

    def halve(self) -> None:
        self.limit = max(1, self.limit // 2)
        self.target = max(1, self.target // 2)


@dataclass
class MicroBatch:
    groups: list[Group] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)
    """For each group, the index of the one that it is, or is a part of."""
    filler: Group | None = None
    """Run after the groups, with no weight, where this rank must make the calls that the others make."""
    share: float = 1.0
    """This rank's part in a loss of the micro-batch as a whole, where it has groups and other ranks may have too."""


def forward_tokens(groups: Sequence[Group], shared: bool) -> int:
    """The tokens that take memory in a forward, padding included. Of what is shared, only a prompt counts once."""
    if shared:
        prompts = {group.prompt.signature: len(group.prompt) for group in groups}
        return sum(prompts.values()) + sum(group.tokens - len(group.prompt) for group in groups)
    rows = [len(group.prompt) + len(r) + r.observed_tokens for group in groups for r in group.responses]
    return len(rows) * max(rows, default=0)


class _Load:
    """What the groups of a micro-batch weigh, where what they begin with in common is computed once."""

    def __init__(self, image_token: int | None) -> None:
        self.tree, self.prompts = TokenTree(image_token), set[Hashable]()
        self.common = 0
        """The tokens of the latest prompt that were there already."""
        self.spared = 0.0
        """What `forward_tokens` counts and the memory does not hold."""

    def add(self, group: Group) -> None:
        before, prompt = len(self.tree), self.tree.add([group.prompt])
        self.common = before + len(group.prompt) - len(self.tree)
        for response in group.responses:
            self.tree.add(response.pieces(), prompt)
        if group.prompt.signature not in self.prompts:
            self.prompts.add(group.prompt.signature)
            self.spared += self.common * max(0, 1 - (1 + len(group.responses)) / _COPIES_A_TOKEN)

    def fits(self, tokens: int, limit: int, target: int) -> bool:
        """Another micro-batch would compute the common start again, so a long one raises the target."""
        return tokens - self.spared <= limit and len(self.tree) - self.common <= max(target, 2 * self.common)


def _parts(group: Group, limit: int, shared: bool) -> Iterator[Group]:
    part = replace(group, responses=group.responses[:1])
    for response in group.responses[1:]:
        larger = replace(part, responses=(*part.responses, response))
        if forward_tokens([larger], shared) > limit:
            yield part
            larger = replace(part, responses=(response,))
        part = larger
    yield part


def micro_batches(
    groups: Sequence[Group],
    budget: TokenBudget,
    shared: bool,
    split: bool,
    copies: int = 1,
    image_token: int | None = None,
) -> list[MicroBatch]:
    """Every response once, each group's in order. `copies` is how many times a forward runs each group."""
    limit, target = budget.limit // copies, budget.target // copies
    by_prompt: dict[Hashable, list[int]] = {}
    for index, group in enumerate(groups):
        by_prompt.setdefault(group.prompt.signature, []).append(index)
    batches: list[MicroBatch] = []
    load = _Load(image_token)
    for owner in (index for indices in by_prompt.values() for index in indices):
        whole = not split or forward_tokens([groups[owner]], shared) <= limit
        for part in [groups[owner]] if whole else _parts(groups[owner], limit, shared):
            fits = False
            if batches:
                tokens = forward_tokens([*batches[-1].groups, part], shared)
                if shared:
                    load.add(part)
                fits = load.fits(tokens, limit, target) if shared else tokens <= min(limit, target)
            if not fits:
                batches.append(MicroBatch())
                (load := _Load(image_token)).add(part)
            batches[-1].groups.append(part)
            batches[-1].owners.append(owner)
    return batches
