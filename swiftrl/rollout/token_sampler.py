"""From logits to keyed draws."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from swiftrl.models.logprobs import Distribution
from swiftrl.rollout.drafts import Draft
from swiftrl.rollout.interface import SamplingOptions
from swiftrl.rollout.stop_strings import StopStrings


def truncate(probabilities: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zero all but the `top_k` likeliest, then all but the fewest likeliest that hold `top_p` of what is left."""
    if 0 < top_k < probabilities.shape[1]:
        ranked = probabilities.topk(top_k).values
    elif top_p < 1:
        ranked = probabilities.sort(descending=True).values
    else:
        return probabilities
    if top_p < 1:
        cumulative = ranked.cumsum(-1)
        last = (cumulative < top_p * cumulative[:, -1:]).sum(-1, keepdim=True)
        ranked = ranked.gather(1, last)
    return probabilities.where(probabilities >= ranked[:, -1:], 0)


def gumbel_max(probabilities: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """Draw one id a row: first a block of the vocabulary, then an id in it, each by the Gumbel-max rule.

    Inverting the cumulative sum would let rounding, which follows the batch's size, move a draw across any of the
    vocabulary's many boundaries. A race changes only on a near tie, and two small ones need few random numbers.
    """
    rows, vocabulary = probabilities.shape
    side = math.isqrt(vocabulary - 1) + 1
    noise = np.stack([rng.standard_exponential((2, side), dtype=np.float32) for rng in generators])
    times = torch.from_numpy(noise).clamp(min=1e-30).to(probabilities.device, non_blocking=True)
    blocks = pad(probabilities, (0, side * side - vocabulary)).view(rows, side, side)
    block = (blocks.sum(-1) / times[:, 0]).argmax(-1)
    inside = blocks[torch.arange(rows, device=block.device), block]
    return block * side + (inside / times[:, 1]).argmax(-1)


@dataclass(frozen=True)
class TokenSampler:
    sampling: SamplingOptions
    stop_ids: Collection[int]
    banned: tuple[int, ...]
    stop_strings: StopStrings
    _unsent: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """The last draw's supports on the device, and the tensor in host memory that the drafts have their parts of."""

    def draw(self, logits: Tensor, drafts: Sequence[Draft]) -> None:
        """Add a token to each draft from its row of float32 `logits`, which are overwritten."""
        sampling = self.sampling
        logprobs = Distribution(sampling.temperature or 1.0, self.banned).logprobs(logits)
        kept = probabilities = logprobs.exp()
        if sampling.temperature == 0:
            tokens = logprobs.argmax(-1)
        else:
            kept = truncate(probabilities, sampling.top_k, sampling.top_p)
            tokens = gumbel_max(kept, [draft.rng for draft in drafts])
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        entropy, counts = -logprobs.mul_(probabilities).sum(-1), []
        if sampling.record_support:
            chosen, counts = chosen - kept.sum(-1).log(), [kept.count_nonzero(-1)]
        own_logprobs, entropies, ids, *sizes = self._to_host([chosen, entropy, tokens, *counts])
        if sampling.record_support:
            supports = torch.empty(sum(sizes[0]), dtype=torch.int32)
            self._unsent.append((kept.nonzero_static(size=len(supports))[:, 1].int(), supports))
            for draft, support in zip(drafts, supports.split(sizes[0]), strict=True):
                draft.supports.append(support)
        for draft, token, logprob, entropy in zip(drafts, ids, own_logprobs, entropies, strict=True):
            draft.ids.append(token)
            draft.logprobs.append(logprob)
            draft.entropy.append(entropy)
            draft.advance(
                (token in self.stop_ids and not sampling.ignore_eos)
                or self.stop_strings.completed(draft.ids, draft.turn_start, len(draft.ids))
            )

    def finish(self) -> None:
        """The drafts' supports are whole only after this."""
        if self._unsent:
            self._to_host([])

    def _to_host(self, columns: Sequence[Tensor]) -> list[list[Any]]:
        """A step's one wait. Supports, whose sizes the host must know first, come along with the next."""
        parts = [c if c.is_floating_point() else c.int() for c in (*columns, *(ids for ids, _ in self._unsent))]
        joined = torch.cat([part.view(torch.int32) for part in parts]).cpu().split([len(part) for part in parts])
        if self._unsent:
            self._unsent.pop()[1].copy_(joined[-1])
        return [bits.view(part.dtype).tolist() for bits, part in zip(joined, parts[: len(columns)], strict=False)]
