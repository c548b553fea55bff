"""The usable rows of a set, each decoded and encoded when it is asked for."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from swiftrl.config.sections.data import SetEntry
from swiftrl.data.digests import digest
from swiftrl.data.faults import BadRow, UnusableRow
from swiftrl.data.rows.layout.columns import ColumnLayout
from swiftrl.data.rows.reader import RowReader
from swiftrl.data.rows.turns import carried_images, carrying
from swiftrl.groups import Example, Group
from swiftrl.messages import UserError
from swiftrl.runs.records import Skipped

if TYPE_CHECKING:
    from swiftrl.data.encode.encoder import Encoder


class RowWentBad(UserError):
    def __init__(self, message: str, skipped: Skipped | None = None) -> None:
        super().__init__(message)
        self.skipped = skipped


class TableSlice(NamedTuple):
    """Consecutive rows of one table."""

    reader: RowReader
    rows: range
    entry: SetEntry


class Dataset:
    def __init__(self, parts: Sequence[TableSlice], facts: np.ndarray, encoder: Encoder | None, encoding: str) -> None:
        """`facts` is what checking found for each row, with its `key`, which counts through the parts' rows.

        Without an encoder it gives no groups.
        """
        self._parts, self._keys, self._encoder = parts, facts["key"].copy(), encoder
        self._starts = np.cumsum([0, *(len(part.rows) for part in parts)])
        self._facts, self._encoding = facts, encoding
        self.key_span = int(self._starts[-1])
        """Every key is below it."""
        self.sets: dict[str, range] = {}
        """The indices of each set's rows, by name. A lone set's is "", and those in a mix follow one another."""
        self.entries: dict[str, SetEntry] = {}
        for part, (start, stop) in zip(
            parts, pairwise(np.searchsorted(self._keys, self._starts).tolist()), strict=True
        ):
            if start < stop:
                name = part.entry.name
                self.sets[name] = range(self.sets[name].start if name in self.sets else start, stop)
                self.entries[name] = part.entry
        self.prompt_tokens: np.ndarray = facts["prompt_tokens"].copy()
        self.response_tokens: np.ndarray = facts["response_tokens"].copy()
        """Summed over a row's given responses."""
        self.longest_response: np.ndarray = facts["longest_response"].copy()
        self.prompt_hashes: np.ndarray = facts["prompt_hash"].copy()
        """Of each row's own words and images, whatever the model and the templates."""
        self.has_images = bool(facts["images"].any())
        files = facts["files_hash"][facts["files_hash"] != 0]
        self.image_files = hashlib.sha256(files.astype("<u8").tobytes()).hexdigest()[:32] if len(files) else None
        """A fingerprint of their contents."""
        self.layout = " | ".join(dict.fromkeys(str(part.reader.layout) for part in parts))
        self.fingerprint = digest(
            [(part.reader.fingerprint, part.rows.start, part.rows.stop) for part in parts],
            hashlib.sha256(self._keys.tobytes() + facts["prompt_hash"].tobytes()).hexdigest(),
            self.image_files,
            encoding,
        )
        """Changes with the rows, their images' contents, and anything that changes their encoding."""

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def weights(self) -> list[float] | None:
        """One a set; None where they are mixed by size."""
        given = [entry.own.weight for entry in self.entries.values()]
        return [weight or 1.0 for weight in given] if any(given) else None

    def by_set(self) -> Iterator[tuple[SetEntry, Dataset]]:
        for name, rows in self.sets.items():
            facts = self._facts[rows.start : rows.stop]
            is_all = len(rows) == len(self)
            yield self.entries[name], self if is_all else Dataset(self._parts, facts, self._encoder, self._encoding)

    def spread(self, count: int) -> Iterator[tuple[str, ColumnLayout, dict[str, Any]]]:
        """The place, layout and columns of up to `count` evenly spaced rows. No image is decoded."""
        for index in range(0, len(self), -(-len(self) // count) or 1):
            (reader, *_), number = self._locate(index)
            record = next(reader.table.records(number, number + 1))
            with suppress(BadRow, UnusableRow):  # `example` reports it.
                yield f"{reader.table.name} {record.place}", reader.layout, reader.read(record).columns

    def example(self, index: int, with_images: bool = True) -> Example:
        key, ((reader, _, entry), number) = int(self._keys[index]), self._locate(index)
        record = next(reader.table.records(number, number + 1))
        try:
            row = reader.read(record)
            originals = tuple(map(reader.images.locate, row.images)) if with_images else ()
            images = tuple(map(reader.images.load, originals))
            later = row.continuations if with_images else ()
            continuations = tuple(carrying(turns, map(reader.images.load, carried_images(turns))) for turns in later)
            shown = row.teacher[1] if row.teacher and with_images else []
            teachers = images if shown == row.images else tuple(map(reader.images.load, shown))
        except BadRow as error:
            raise self._went_bad(index, error) from error
        example = Example(
            source=reader.table.name, row=number, key=key, prompt=row.prompt, messages=row.messages,
            images=images, responses=row.responses, scores=row.scores, columns=row.columns,
            continuations=continuations, originals=originals, set_name=entry.name,
            rewards=None if entry.own.rewards is None else tuple(entry.own.rewards),
            templated=bool(entry.data.prompt_template),
        )  # fmt: skip
        if row.teacher is None:
            return example
        return replace(example, teacher=replace(example, messages=row.teacher[0], images=teachers, originals=()))

    def group(self, index: int) -> Group:
        assert self._encoder is not None
        example = self.example(index)
        try:
            if example.continuations:
                return Group(example, *self._encoder.conversation(example))
            prompt = self._encoder.prompt(example)
            return Group(example, prompt, self._encoder.responses(example, prompt))
        except BadRow as error:
            raise self._went_bad(index, error) from error

    def _locate(self, index: int) -> tuple[TableSlice, int]:
        key = int(self._keys[index])
        which = int(np.searchsorted(self._starts, key, side="right")) - 1
        return self._parts[which], self._parts[which].rows[key - int(self._starts[which])]

    def _went_bad(self, index: int, error: BadRow) -> RowWentBad:
        (reader, *_), number = self._locate(index)
        fault = f"{next(reader.table.records(number, number + 1)).place}: {error}"
        return RowWentBad(
            f"{reader.table.name} {fault}. It was sound when the run began: restore it and resume, or set "
            "data.on_bad_row=skip.",
            Skipped(reader.table.name, number, fault),
        )
