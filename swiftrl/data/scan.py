"""Reading every row once before training: is it sound, and how long is it?"""

from __future__ import annotations

import hashlib
import json
import multiprocessing
import os
import sys
import time
import zipfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from swiftrl.config.cache_folder import cache_folder
from swiftrl.data.digests import code_digest, digest, file_state
from swiftrl.data.faults import BadRow, UnusableRow
from swiftrl.data.files.formats import Record
from swiftrl.data.rows.reader import Row, RowReader
from swiftrl.data.rows.turns import carried_images, carrying, message_text
from swiftrl.messages import UserError, log
from swiftrl.runs.storage import atomic_write

if TYPE_CHECKING:
    from swiftrl.data.encode.encoder import Encoder

FACTS = np.dtype(
    [
        ("sound", "?"), ("prompt_tokens", "i8"), ("response_tokens", "i8"), ("longest_response", "i8"),
        ("images", "i4"), ("prompt_hash", "u8"), ("files_hash", "u8"), ("tools", "?"),
    ]
)  # fmt: skip
CHUNK = 128
WORTH_WORKERS = 5.0
"""Seconds of work left, above which it is shared between processes."""
_MOST_WORKERS = 16
_HASHED_CHARS = 2**22


@dataclass
class ScanResult:
    facts: np.ndarray
    """FACTS, one a row. `prompt_hash` covers the prompt's text and its images' contents; `files_hash`, the contents
    of its image files alone, and is 0 without any."""
    faults: list[tuple[int, str, str, bool]] = field(default_factory=list)
    """Row, place, reason, and whether the row is bad rather than unusable."""
    doubts: dict[str, tuple[int, str]] = field(default_factory=dict)
    """How many rows gave cause for each, and the place of the first."""
    files: list[str] = field(default_factory=list)
    """The image files that were looked for."""


def scan_rows(reader: RowReader, rows: range, encoder: Encoder, encoding: str, skip_bad: bool) -> ScanResult:
    """From the cache, if neither the rows, their image files nor the encoding have changed."""
    key = digest(reader.fingerprint, reader.images, rows.start, rows.stop, encoding, code_digest())
    path = cache_folder("checked") / f"{key}.npz"
    checked = recall(path)
    if checked is None:
        checked = _joined(_check_chunks(reader, rows, encoder, skip_bad))
        # A download that failed may work the next time.
        if not (reader.images.fetch_urls and any(bad for *_, bad in checked.faults)):
            remember(path, checked)
    if not skip_bad:
        _refuse_bad_rows(reader, checked)
    return checked


def _refuse_bad_rows(reader: RowReader, checked: ScanResult) -> None:
    for _, place, reason, bad in checked.faults:
        if bad:
            raise bad_row_error(reader, place, reason)


def bad_row_error(reader: RowReader, place: str, reason: str) -> UserError:
    return UserError(f"{reader.table.name} {place}: {reason}. Fix the row, or set data.on_bad_row=skip.")


def _check_chunks(reader: RowReader, rows: range, encoder: Encoder, skip_bad: bool) -> Iterator[ScanResult]:
    chunks = [rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK)]
    console = Console(stderr=True)
    bar = Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(),
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal,
    )  # fmt: skip
    with bar, ExitStack() as stack:
        task = bar.add_task(f"Checking {escape(reader.table.name)}", total=len(rows))
        results: Iterator[ScanResult] = (_check_chunk(reader, encoder, chunk) for chunk in chunks)
        said = time.monotonic()
        for done, chunk in enumerate(chunks, 1):
            began = time.monotonic()
            checked = next(results)
            if not skip_bad:
                _refuse_bad_rows(reader, checked)
            yield checked
            bar.update(task, advance=len(chunk), refresh=True)
            now = time.monotonic()
            if bar.disable and now - said > 15:
                said = now
                log.info(f"Checking {reader.table.name}: {done * CHUNK:,} of {len(rows):,} rows")
            # The first chunk pays for compiling templates and measuring image sizes; the second shows the pace.
            if done == 2 and (now - began) * len(chunks[2:]) > WORTH_WORKERS and (workers := _workers()) > 1:
                pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (reader, encoder))
                stack.callback(pool.shutdown, cancel_futures=True)
                results = pool.map(_check_in_worker, chunks[2:])


def _workers() -> int:
    """Forked, so that they start at once and share the encoder. Only on Linux is that safe."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


_adopted: tuple[RowReader, Encoder]


def _adopt(reader: RowReader, encoder: Encoder) -> None:
    import torch

    global _adopted
    _adopted = reader, encoder
    # The parent's thread pools did not come along, and waiting for them would hang.
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _check_in_worker(chunk: range) -> ScanResult:
    return _check_chunk(*_adopted, chunk)


def _check_chunk(reader: RowReader, encoder: Encoder, chunk: range) -> ScanResult:
    checked = ScanResult(np.zeros(len(chunk), FACTS))
    for index, record in enumerate(reader.table.records(chunk.start, chunk.stop)):
        try:
            checked.facts[index] = _check_row(reader, encoder, record, checked)
        except (BadRow, UnusableRow) as error:
            checked.faults.append((chunk[index], record.place, str(error), isinstance(error, BadRow)))
    return checked


def inspect_images(reader: RowReader, row: Row, checked: ScanResult) -> tuple[list[tuple[int, int]], bytes, bytes]:
    """The sizes of all a row's images; the digests of its prompt's; and those of its files. Raises BadRow."""
    sizes: list[tuple[int, int]] = []
    pictures, files = b"", b""
    later = [image for turns in row.continuations for image in carried_images(turns)]
    teachers = row.teacher[1] if row.teacher else []
    for value in (*row.images, *later, *teachers):
        found = reader.images.locate(value)
        if isinstance(found, Path):
            checked.files.append(str(found))
        size, contents = reader.images.inspect(found)
        pictures += contents if len(sizes) < len(row.images) else b""
        sizes.append(size)
        files += contents if isinstance(found, Path) else b""
    return sizes, pictures, files


def _check_row(reader: RowReader, encoder: Encoder, record: Record, checked: ScanResult) -> tuple[int, ...]:
    row = reader.read(record)
    sizes, pictures, files = inspect_images(reader, row, checked)
    own, rest = sizes[: len(row.images)], iter(sizes[len(row.images) :])
    if continuations := [carrying(turns, rest) for turns in row.continuations]:
        prompt, responses = encoder.conversation_lengths(row.messages, own, continuations, row.columns, row.doubts)
    else:
        prompt, responses = encoder.lengths(row.messages, own, row.responses, row.columns, row.doubts)
    if row.teacher:  # The longer of the two prompts is held to the limits.
        prompt = max(prompt, encoder.lengths(row.teacher[0], list(rest), (), row.columns)[0])
    for doubt in dict.fromkeys(row.doubts):
        _count(checked, doubt, 1, record.place)
    # The words of a prompt that no model could take would fill the memory.
    words = [(turn["role"], message_text(turn)[:_HASHED_CHARS].split()) for turn in row.turns]
    identity = hashlib.sha256(json.dumps(words).encode() + pictures)
    hashes = (int.from_bytes(found[:8]) for found in (identity.digest(), files and hashlib.sha256(files).digest()))
    tools = bool(encoder.tools(row.columns)) or any(
        turn.get("tool_calls") for turn in chain(row.messages, *continuations)
    )
    return True, prompt, sum(responses), max(responses, default=0), len(sizes), *hashes, tools


def _count(checked: ScanResult, doubt: str, rows: int, place: str) -> None:
    before, first = checked.doubts.get(doubt, (0, place))
    checked.doubts[doubt] = (before + rows, first)


def _joined(chunks: Iterator[ScanResult]) -> ScanResult:
    whole = ScanResult(np.zeros(0, FACTS))
    facts = [whole.facts]
    for chunk in chunks:
        facts.append(chunk.facts)
        whole.faults += chunk.faults
        whole.files += chunk.files
        for doubt, (rows, place) in chunk.doubts.items():
            _count(whole, doubt, rows, place)
    whole.facts, whole.files = np.concatenate(facts), list(dict.fromkeys(whole.files))
    return whole


def _files_state(files: list[str]) -> str:
    return digest([file_state(file) for file in files])


def remember(path: Path, checked: ScanResult) -> None:
    rest = json.dumps([checked.faults, checked.doubts, checked.files, _files_state(checked.files)])
    with atomic_write(path) as partial, partial.open("wb") as file:
        np.savez(file, facts=checked.facts, rest=np.frombuffer(rest.encode(), np.uint8))


def recall(path: Path) -> ScanResult | None:
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as stored:
        faults, doubts, files, state = json.loads(stored["rest"].tobytes())
        if state == _files_state(files):
            return ScanResult(stored["facts"], faults, doubts, files)
    return None
