"""The built-in sampler, which runs the policy that is being trained."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

import torch

from swiftrl.distributed.devices import free_bytes, is_gpu, is_out_of_memory, sizes_for
from swiftrl.distributed.strategies.base import Strategy
from swiftrl.groups import Group, Response
from swiftrl.messages import UserError, log
from swiftrl.models.backbone import Backbone
from swiftrl.models.forward.batching import TokenBudget
from swiftrl.models.limits import positions
from swiftrl.models.memory import ModelShape
from swiftrl.rollout.drafts import ContextWarning, Draft, new_drafts
from swiftrl.rollout.interface import Episode, SamplingOptions
from swiftrl.rollout.merged_lora import merged_decoder
from swiftrl.rollout.replies import CacheOutgrown, Replies
from swiftrl.rollout.row_decoder import decode_rows
from swiftrl.rollout.shared_decoder import SharedDecoder
from swiftrl.rollout.step_graph import StepGraph
from swiftrl.rollout.stop_strings import StopStrings
from swiftrl.rollout.token_sampler import TokenSampler


def stop_tokens(model: Any, tokenizer: Any) -> tuple[int, ...]:
    """The tokenizer's EOS, and all that the model's generation config names."""
    named = model.generation_config.eos_token_id
    ids = [tokenizer.eos_token_id, *(named if isinstance(named, list | tuple) else [named])]
    return tuple(dict.fromkeys(token for token in ids if token is not None))


def step_graph(backbone: Backbone, strategy: Strategy) -> StepGraph | None:
    """None where no step can be replayed: recurrent states move, and so do sharded weights and stretched positions."""
    family, device = backbone.family, backbone.compute_device
    fixed = family is not None and not (family.recurrent or family.steady_positions) and strategy.plain_weights
    return StepGraph(device) if fixed and is_gpu(device) else None


def rows_that_fit(
    shape: ModelShape, dtype: torch.dtype, tokens: float, free: float, device: torch.device
) -> tuple[float, int]:
    """The bytes of a response that is being decoded, and how many to decode together."""
    # Sorting for top-p holds about eight numbers an id.
    row = tokens * shape.cache_bytes(dtype) + shape.state_bytes() + 32 * shape.vocabulary
    return row, min(int(0.4 * free / row), sizes_for(device).decoded_rows)


@dataclass
class Sampler:
    backbone: Backbone
    strategy: Strategy
    budget: TokenBudget
    tokenizer: Any
    stop_ids: tuple[int, ...]
    banned: tuple[int, ...]
    max_rows: Literal["auto"] | int = "auto"
    interruptible: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Surrounds the decoding, which makes no collective call."""
    graph: StepGraph | None = None
    _context_warning: ContextWarning = field(default_factory=ContextWarning)

    def reports_support(self, sampling: SamplingOptions) -> bool:
        return True

    def weights_changed(self) -> None:
        """There is no second copy of the weights to bring up to date."""

    def close(self) -> None:
        """Nothing outlives a call of `sample`."""

    @torch.no_grad()
    def sample(
        self, groups: Sequence[Group], sampling: SamplingOptions, episodes: Sequence[Sequence[Episode]] | None = None
    ) -> list[tuple[Response, ...]]:
        token_sampler = TokenSampler(sampling, self.stop_ids, self.banned, StopStrings(sampling.stop, self.tokenizer))
        drafts = new_drafts(groups, sampling, episodes, context := positions(self.backbone.model.config))
        with self.strategy.gathered(self.backbone), self.strategy.autocast(), self.interruptible():
            while groups and not self._decode(groups, drafts, token_sampler):
                # Finished turns stay, since their tools have run.
                for draft in chain.from_iterable(drafts):
                    draft.restart_turn()
        token_sampler.finish()
        self._context_warning.check(drafts, sampling, f"The model's {context} positions")
        return [tuple(draft.response() for draft in group) for group in drafts]

    def _decode(self, groups: Sequence[Group], drafts: Sequence[list[Draft]], token_sampler: TokenSampler) -> bool:
        """False if it must go on with fewer groups at a time."""
        backbone, samples = self.backbone, token_sampler.sampling.samples
        capacity_for = self._capacity(groups, token_sampler.sampling)
        capacity = capacity_for(max(draft.observed_tokens for draft in chain.from_iterable(drafts)))
        replies = Replies(drafts, lambda draft: capacity_for(draft.observed_tokens) >= capacity)
        try:
            if backbone.family is None:
                decode_rows(backbone, token_sampler, groups, drafts, capacity, replies)
            else:
                with merged_decoder(backbone.model.get_decoder(), backbone.compute_dtype):
                    decoder = SharedDecoder(backbone, token_sampler, self.budget, self.graph)
                    decoder.decode(groups, drafts, capacity, replies)
        except CacheOutgrown:
            return False
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if capacity == 1:
                raise UserError(
                    "The sampler ran out of memory on one prompt's responses. Lower rollout.group_size (in an "
                    "evaluation, eval.samples), rollout.max_new_tokens or data.max_prompt_tokens."
                ) from error
            self.max_rows = capacity // 2 * samples
            log.warning("The sampler ran out of memory; going on with rollout.max_rows=%d.", self.max_rows)
            return False
        finally:
            if self.graph is not None:
                self.graph.forget()
        return True

    def _capacity(self, groups: Sequence[Group], sampling: SamplingOptions) -> Callable[[int], int]:
        """How many groups to decode together, by the most tokens that a response has observed."""
        backbone, device, samples = self.backbone, self.backbone.compute_device, sampling.samples
        if (rows := self.max_rows) != "auto":
            return lambda _: min(len(groups), max(1, rows // samples))
        shape, free = ModelShape.of(backbone.model.config.get_text_config()), free_bytes(device)
        prompt = max(len(group.prompt) for group in groups) / (samples if backbone.family else 1)

        def capacity(observed: int) -> int:
            # Rounded up to a power of two, since each change has the cache filled anew.
            tokens = prompt + sampling.max_new_tokens + (observed and 2 ** observed.bit_length())
            most = rows_that_fit(shape, backbone.compute_dtype, tokens, free, device)[1]
            return min(len(groups), max(1, most // samples))

        return capacity
