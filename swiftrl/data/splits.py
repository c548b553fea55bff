"""A run's training and evaluation sets, checked once for the whole job."""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from swiftrl.config.cross_checks import require_training_data
from swiftrl.config.sections.data import SetEntry
from swiftrl.config.settings import Settings
from swiftrl.data.dataset import Dataset, TableSlice
from swiftrl.data.encode.encoder import Encoder
from swiftrl.data.opening import layout_warnings, open_set
from swiftrl.data.row_history import keep_places
from swiftrl.data.scan import scan_rows
from swiftrl.data.selection import hold_out, select
from swiftrl.distributed.world import World
from swiftrl.messages import UserError, log
from swiftrl.runs.records import Skipped

_Checked = tuple[list[TableSlice], np.ndarray]
"""A set's tables, and the facts of its usable rows."""


@dataclass(frozen=True)
class Splits:
    train: Dataset | None
    """All the training sets."""
    eval: dict[str, Dataset]
    """A single unnamed set has the key ""."""
    skipped: list[Skipped]


def load_data(
    settings: Settings, encoder: Encoder, world: World, train: bool = True, run: Path | None = None
) -> Splits:
    """Collective. With `train=False`, data.train is read only if data.eval is a share of it."""
    data, first_rows = settings.data, slice(settings.eval.max_rows)
    encoding = encoder.fingerprint()
    skipped: list[Skipped] = []
    for warning in encoder.warnings():
        log.warning(warning)

    def load(entries: list[SetEntry]) -> list[_Checked]:
        opened = [_open_everywhere(entry, settings, encoder, world) for entry in entries]
        chosen, left_out = world.on_main(lambda: _choose(opened, encoder, encoding, run))
        skipped.extend(left_out)
        if any(rows["tools"].any() for rows in chosen):
            encoder.keep_tool_format()
        return list(zip(opened, chosen, strict=True))

    def dataset(title: str, parts: list[TableSlice], rows: np.ndarray) -> Dataset:
        result = Dataset(parts, rows, encoder, encoding)
        more = f" and {len(parts) - 1} more" if len(parts) > 1 else ""
        log.info(f"{title}: {len(result):,} rows of {parts[0].reader.table.name}{more}, read as {result.layout}")
        return result

    share = data.eval if isinstance(data.eval, float) else None
    sets = load(require_training_data(settings)) if train or share else []
    held_out: list[_Checked] = []
    if share:
        halves = hold_out({parts[0].entry.title: rows for parts, rows in sets}, share)
        held_out = [(parts, held) for (parts, _), (_, held) in zip(sets, halves, strict=True)]
        sets = [(parts, kept) for (parts, _), (kept, _) in zip(sets, halves, strict=True)]
    training, evaluation = None, {}
    if train:
        each = [dataset(parts[0].entry.title, parts, rows) for parts, rows in sets]
        training = each[0] if len(each) == 1 else Dataset(*_joined(sets), encoder, encoding)
    for parts, held in held_out:
        name = parts[0].entry.name
        evaluation[name] = dataset(f"data.eval.{name}".rstrip("."), parts, held[first_rows])
        if train and (unused := len(held) - len(evaluation[name])):
            log.warning(
                f"data.eval={share:g} holds out {len(held):,} rows, and eval.max_rows={first_rows.stop} leaves "
                f"{unused:,} of them neither trained nor evaluated. Lower data.eval, or set eval.max_rows=null."
            )
    for entry in data.sets("eval"):
        ((parts, rows),) = load([entry])
        rows = rows[first_rows]
        evaluation[entry.name] = dataset(entry.title, parts, rows)
        seen = [trained["prompt_hash"] for _, trained in sets]
        if seen and (shared := np.isin(rows["prompt_hash"], np.concatenate(seen)).sum()):
            log.warning(
                f"{entry.title}: {shared:,} of {len(rows):,} prompts also occur in data.train, so its scores will "
                "flatter the model. data.eval=0.1 holds out a share of data.train instead."
            )
    return Splits(training, evaluation, list(dict.fromkeys(skipped)))


def _choose(
    sets: list[list[TableSlice]], encoder: Encoder, encoding: str, run: Path | None
) -> tuple[list[np.ndarray], list[Skipped]]:
    """The usable rows of each set, and all the others."""
    entry = sets[0][0].entry
    skips = entry.data.on_bad_row == "skip"
    results = [[scan_rows(part.reader, part.rows, encoder, encoding, skips) for part in parts] for parts in sets]
    keeps = not entry.for_eval and any(result.facts["sound"].any() for result in chain(*results))
    gone = keep_places(run, list(chain(*sets)), list(chain(*results))) if run and keeps else []
    chosen = [
        select(parts[0].entry.title, parts, found, entry.data) for parts, found in zip(sets, results, strict=True)
    ]
    return [rows for rows, _ in chosen], [*chain(*(left_out for _, left_out in chosen)), *gone]


def _joined(sets: list[_Checked]) -> _Checked:
    """With keys that count through them all."""
    parts: list[TableSlice] = []
    facts = []
    for own, rows in sets:
        facts.append(rows.copy())
        facts[-1]["key"] += sum(len(part.rows) for part in parts)
        parts += own
    return parts, np.concatenate(facts)


def _open_everywhere(entry: SetEntry, settings: Settings, encoder: Encoder, world: World) -> list[TableSlice]:
    """Rank 0 goes first and fills the caches; the others may share them, but need not."""
    parts: list[TableSlice] = []
    title = entry.title

    def open_parts() -> list[str]:
        parts.extend(open_set(entry, settings, encoder.has_template))
        return [part.reader.fingerprint for part in parts]

    expected = world.on_main(open_parts)
    fault = None
    try:
        if not world.is_main and open_parts() != expected:
            fault = f"{title} has other contents on rank {world.rank} than on rank 0. Give every node the same files."
    except UserError as error:
        fault = f"On rank {world.rank}: {error}"
    if fault := next(filter(None, world.gather(fault)), None):
        raise UserError(fault)
    for warning in layout_warnings(parts):
        log.warning(warning)
    return parts
