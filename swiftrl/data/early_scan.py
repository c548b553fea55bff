"""The part of the scan that needs no tokenizer, on as many rows as a moment allows. Imports no torch."""

import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

import numpy as np

from swiftrl.config.cache_folder import cache_folder
from swiftrl.config.settings import Settings
from swiftrl.data.dataset import Dataset, TableSlice
from swiftrl.data.digests import code_digest, digest
from swiftrl.data.faults import BadRow, DamagedImage, UnusableRow
from swiftrl.data.files.formats import Record
from swiftrl.data.opening import open_set
from swiftrl.data.rows.reader import RowReader
from swiftrl.data.scan import FACTS, ScanResult, bad_row_error, inspect_images, recall, remember
from swiftrl.data.tasks.table import TaskTable

LEAST_ROWS = 32
"""Of each set, however long they take."""


def scan_early(parts: Sequence[TableSlice], settings: Settings, seconds: float) -> None:
    """Refuse a bad row among a set's first, or a line that could not be parsed anywhere in it.

    `parts` are opened without the hub, and with a chat template unless the settings rule one out.
    """
    key = digest([(r.fingerprint, r.images, rows.start, rows.stop) for r, rows, _ in parts], code_digest())
    path = cache_folder("checked") / f"{key}-early.npz"
    if recall(path) is not None:
        return
    checked = ScanResult(np.zeros(0, FACTS))
    plain = cache(lambda: open_set(parts[0].entry, settings, has_template=False, hub=False))
    # The full scan gives PIL's.
    with warnings.catch_warnings(action="ignore"):
        for index, record in _records(parts, time.monotonic() + seconds):
            reason = _fault(parts[index].reader, record, checked)
            # Whether the model has a template is not known yet, so the row must be bad either way.
            if reason and reason == _fault(plain()[index].reader, record, checked):
                raise bad_row_error(parts[index].reader, record.place, reason)
    remember(path, checked)


def unscanned(parts: Sequence[TableSlice], count: int) -> Dataset:
    """Up to `count` evenly spaced rows, of which nothing is known."""
    total = sum(len(part.rows) for part in parts)
    keys = range(0, total, -(-total // count))
    facts = np.zeros(len(keys), [*FACTS.descr, ("key", "i8")])
    facts["key"] = keys
    return Dataset(parts, facts, None, "")


def is_generated(part: TableSlice) -> bool:
    return isinstance(part.reader.table, TaskTable)


def _records(parts: Sequence[TableSlice], deadline: float) -> Iterator[tuple[int, Record]]:
    """Each with the index of its part."""
    read = 0
    for index, part in enumerate(parts):
        # Generated rows are all alike, so more of them would tell nothing new.
        rows = part.rows[:LEAST_ROWS] if is_generated(part) else part.rows
        for record in part.reader.table.records(rows.start, rows.stop):
            if read >= LEAST_ROWS and time.monotonic() >= deadline:
                break
            read += 1
            yield index, record
        if unparsed := part.reader.table.first_fault(rows):
            yield index, unparsed


def _fault(reader: RowReader, record: Record, checked: ScanResult) -> str | None:
    try:
        # A reward's or a tool's file, which is imported later, may have PIL accept a truncated image.
        with suppress(UnusableRow, DamagedImage):
            inspect_images(reader, reader.read(record), checked)
    except BadRow as error:
        return str(error)
    return None
