"""Putting together the data, the models and the trainer that some settings describe."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import transformers

from swiftrl.config.settings import Settings
from swiftrl.data.encoding import Encoder
from swiftrl.data.loading import Data, load_data
from swiftrl.distributed.world import World
from swiftrl.engine.context import Context
from swiftrl.messages import UserError
from swiftrl.models.sources import find_model
from swiftrl.runs.directory import Run
from swiftrl.trainers.base import Trainer
from swiftrl.trainers.registry import trainer_class


def prepare_data(settings: Settings, world: World, train: bool) -> tuple[Encoder, Data]:
    """Collective. All that can be checked without loading weights."""
    source = find_model(settings.model.path, "model.path", settings.model.trust_remote_code)
    encoder = Encoder(settings.model, settings.data)
    data = load_data(settings, encoder, world, train)
    if data.train is not None and trainer_class(settings.trainer.name).needs_images and not data.train.has_images:
        raise UserError(
            f"trainer.name={settings.trainer.name} learns from images, and data.train has none. Set trainer.name=grpo."
        )
    positions = getattr(source.config.get_text_config(), "n_positions", None)
    if positions and data.train is not None and settings.trainer.data_kind == "prompts":
        needed = int(data.train.prompt_tokens.max()) + settings.rollout.max_new_tokens
        if needed > positions:
            raise UserError(
                f"{source.path} has {positions} positions; the longest prompt and its response need {needed}. "
                "Lower rollout.max_new_tokens or data.max_prompt_tokens."
            )
    return encoder, data


@contextmanager
def assemble(
    settings: Settings, world: World, train: bool, run: Run | None = None
) -> Iterator[tuple[Context, Trainer[Any]]]:
    """Collective."""
    transformers.utils.logging.disable_progress_bar()
    encoder, data = prepare_data(settings, world, train)
    if run is not None:
        run.write_skipped(data.skipped)
    method = trainer_class(settings.trainer.name)
    needs = method.needs(settings) if train else method.needs_to_evaluate(settings)
    with closing(Context(settings, world, encoder, data, needs, run)) as context:
        yield context, method(context)
