"""Mistakes in the data that can be told before torch and transformers are imported. The full scan finds the rest."""

import time
from collections.abc import Sequence

from swiftrl.api.fingerprints.job import job_fingerprints
from swiftrl.api.notes import without_notes
from swiftrl.config.idle_settings import samples_responses
from swiftrl.config.job import Job
from swiftrl.config.sections.data import SetEntry
from swiftrl.config.settings import Settings
from swiftrl.data.dataset import TableSlice
from swiftrl.data.early_scan import is_generated, scan_early, unscanned
from swiftrl.data.files.archives import is_archive
from swiftrl.data.files.sources import resolve
from swiftrl.data.opening import layout_warnings, open_set, uses_hub
from swiftrl.messages import UserError, log
from swiftrl.rewards.preflight import ROWS_READ, check_columns
from swiftrl.rewards.registry import BUILT_IN, REGISTERED
from swiftrl.runs.identity import Identity
from swiftrl.runs.resume_rules import choose_directory, next_record

SECONDS = 1.5
"""For reading rows, in all the sets together. The full scan reads them again."""
LARGEST_SET = 2**28
"""Bytes. To copy more, or to unpack an archive, would hold up what else can be refused at once."""


def refuse_data_mistakes(settings: Settings, train: bool, job: Job | None = None) -> None:
    """With `train=False`, data.train counts only if data.eval is a share of it. A `job` that is finished passes."""
    opened: list[TableSlice] = []
    try:
        _check_sets(settings, train, opened)
    except UserError:
        if job is not None and _is_finished(job):
            return
        # They may explain it. Without a mistake, the full scan gives them.
        for warning in layout_warnings(opened):
            log.warning(warning)
        raise


def _check_sets(settings: Settings, train: bool, opened: list[TableSlice]) -> None:
    data, share = settings.data, isinstance(settings.data.eval, float)
    entries = data.sets() if train or share else data.sets("eval")
    # First, so that a missing file is told before a large one is read.
    entries = [entry for entry in entries if _opens_quickly(entry)]
    scored, left = [], SECONDS
    for done, entry in enumerate(entries):
        # The hub may mean a long download, which is not for a job that this machine then refuses.
        parts = open_set(entry, settings, has_template=data.chat_template is not False, hub=False)
        opened += parts
        if parts and data.on_bad_row == "error":
            began = time.monotonic()
            scan_early(parts, settings, left / (len(entries) - done))
            left -= time.monotonic() - began
        if not uses_hub(entry) and _is_scored(entry, settings) and not all(map(is_generated, parts)):
            scored.append(parts)
    _check_columns(settings, scored)


def _opens_quickly(entry: SetEntry) -> bool:
    files = [file for source in resolve(entry.own.path, entry.for_eval) for file in source.files]
    return sum(file.stat().st_size for file in files) <= LARGEST_SET and not is_archive(entry.data.image_root or "")


def _is_scored(entry: SetEntry, settings: Settings) -> bool:
    evaluated = entry.for_eval or isinstance(settings.data.eval, float)
    return samples_responses(settings) and (evaluated or settings.trainer.data_kind == "prompts")


def _check_columns(settings: Settings, sets: Sequence[Sequence[TableSlice]]) -> None:
    # A user's reward file is not imported for this: it may load a model, and a launcher would hold on to that.
    known = {name: r for name, r in settings.rewards.items() if (r.fn or name) in BUILT_IN | REGISTERED}
    if known:
        with without_notes():
            check_columns(settings.model_copy(update={"rewards": known}), [unscanned(s, ROWS_READ) for s in sets])


def _is_finished(job: Job) -> bool:
    """Such a run has always answered whatever its rows are like now."""
    try:
        with without_notes(), job_fingerprints(job.settings) as (digests, contents):
            identity = Identity.of(job, digests)
            path = choose_directory(job, identity, contents)
            return bool(next_record(path, job, identity, contents)["status"] == "finished")
    except UserError:
        return False
