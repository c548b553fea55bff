"""GRPO with a second look at each response, in which the images are masked."""

from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from swiftrl.config.methods import GrpoSettings, ImageMask
from swiftrl.distributed.devices import is_gpu
from swiftrl.engine.context import Context
from swiftrl.groups import Group, Prompt, Response
from swiftrl.groups.randomness import keyed_rng
from swiftrl.objectives.segments import spread
from swiftrl.runs.records import Sample, SampleGroup
from swiftrl.trainers.base import annotated, lengths_of
from swiftrl.trainers.grpo import Grpo
from swiftrl.trainers.perception.masking import masked

S = TypeVar("S", bound=GrpoSettings)


class MaskedGrpo(Grpo[S]):
    """Its settings have `perception`, an `ImageMask`. What it `note`s of each token is saved as `perception_kl`."""

    needs_images = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._masking: ImageMask = vars(self.settings)["perception"]
        # An evaluation spells out millions of tokens.
        self._spelling = cache(lambda token: context.encoder.tokenizer.decode([token]))
        self._ahead: dict[tuple[Prompt, tuple[int, ...]], Future[Prompt]] = {}

    @contextmanager
    def masking_ahead(self, groups: Sequence[Group], key: tuple[int, ...]) -> Iterator[None]:
        """The cores that a GPU leaves idle make these groups' prompts ready for a `with_masks` inside."""
        masker = ThreadPoolExecutor(1, thread_name_prefix="swiftrl-masks")
        for group in groups:
            if group.prompt.images and is_gpu(self.context.world.device):
                own_key = (*key, group.example.key)
                self._ahead[group.prompt, own_key] = masker.submit(self._masked, group.prompt, own_key)
        try:
            yield
        finally:
            masker.shutdown(wait=False, cancel_futures=True)
            self._ahead.clear()

    def _masked(self, content: Prompt, key: tuple[int, ...]) -> Prompt:
        return masked(content, self._masking, self.context.encoder, keyed_rng(self.context.settings.seed, *key))

    def mask(self, group: Group, key: tuple[int, ...]) -> Group:
        """With all its images masked, by draws that follow from the seed, the key and the row."""
        done: dict[Hashable, Prompt] = {}

        def mask(content: Prompt, place: tuple[int, ...] = ()) -> Prompt:
            """What several responses saw has one mask, as their prompt does."""
            if content.signature not in done:
                ahead = self._ahead.pop((content, own_key := (*key, group.example.key, *place)), None)
                done[content.signature] = ahead.result() if ahead else self._masked(content, own_key)
            return done[content.signature]

        prompt = mask(group.prompt) if group.prompt.images else group.prompt
        return replace(group, prompt=prompt).with_observed_images(mask)

    def with_masks(self, groups: list[Group], key: tuple[int, ...], score: bool = True) -> list[Group]:
        """Collective. One mask a prompt, so the masked pass shares its prefix too. `score` runs it, for `masked`."""
        with self.context.timer("masked"):
            pictured = [group for group in groups if group.pictured]
            twins = self.context.encode([self.mask(group, key) for group in pictured])
            done = {group: _with_twin(group, twin) for group, twin in zip(pictured, twins, strict=True)}
            if score:
                for group, output in zip(pictured, self.context.infer(twins, self.request), strict=True):
                    done[group] = annotated(done[group], masked=output.logprobs)
        return [done.get(group, group) for group in groups]

    def saw_images(self, groups: Sequence[Group]) -> list[bool]:
        """One a response."""
        return [bool(group.prompt.images or response.pictured) for group in groups for response in group.responses]

    def pictured_tokens(self, groups: Sequence[Group]) -> Tensor:
        """[tokens], in host memory: whether each belongs to a response that saw an image."""
        return spread(torch.tensor(self.saw_images(groups)), lengths_of(groups))

    def sample(self, group: Group, response: Response) -> Sample:
        sample = super().sample(group, response)
        if group.masked_prompt is None:
            return sample
        tokens = [self._spelling(token) for token in sample.response_ids]
        kl = iter(self.notes[response].tolist())
        aligned = [next(kl) if own else None for own in sample.tool_mask or [1] * len(tokens)]
        return replace(sample, tokens=tokens, perception_kl=aligned)

    def samples(self, group: Group) -> SampleGroup:
        # A pixel mask is made after the processor, so there is no picture of it.
        shown = group.masked_prompt.images if group.masked_prompt is not None and self._masking.mask == "patch" else ()
        return replace(super().samples(group), masked_images=list(shown))


def _with_twin(group: Group, twin: Group) -> Group:
    """The masks are kept beside what they mask, so that they stay with any part of the group."""
    pairs = zip(group.responses, twin.responses, strict=True)
    responses = tuple(replace(own, masked_observations=other.observations) for own, other in pairs)
    return replace(group, responses=responses, masked_prompt=twin.prompt)
