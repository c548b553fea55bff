"""Rows by number, from any file, without holding them in memory."""

import gzip
import itertools
import json
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from filelock import FileLock

from swiftrl.config.cache_folder import cache_folder
from swiftrl.data.digests import code_digest, digest, file_digest, is_intact, seal
from swiftrl.data.faults import MAX_ROW_CHARS, BadRow
from swiftrl.data.files.json_rows import NumberedRows, read_text_rows
from swiftrl.messages import UserError
from swiftrl.runs.storage import atomic_write

_Batches = tuple[pa.Schema, Iterator[pa.RecordBatch]]
_BATCH = 256
_TEXT_COLUMNS = {"line": pa.int64(), "json": pa.large_string(), "fault": pa.string(), "new_keys": pa.list_(pa.string())}


@dataclass(frozen=True)
class Record:
    place: str
    """Where a person finds it: "line 7" or "row 6"."""
    values: dict[str, Any]
    fault: str | None = None


@dataclass(eq=False)
class Table(ABC):
    name: str
    digest: str
    columns: tuple[str, ...]
    folder: Path | None
    """Where its relative image paths start."""
    typed: bool
    """False for a spreadsheet, where a list or a number is written as text."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def records(self, start: int, stop: int) -> Iterator[Record]: ...

    def first_fault(self, rows: range) -> Record | None:
        """The first of these that could not be parsed, found without reading the others."""
        return None


class ArrowTable(Table):
    def __init__(self, name: str, digest: str, folder: Path | None, rows: pa.Table) -> None:
        super().__init__(name, digest, tuple(rows.column_names), folder, typed=True)
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def records(self, start: int, stop: int) -> Iterator[Record]:
        as_json = [column for column in self.rows.schema if "arrow.json" in str(column.type)]
        for row, values in enumerate(self._values(start, stop), start):
            for column in as_json:
                values[column.name] = _decode_json(values[column.name], column.type)
            yield Record(f"row {row}", values)

    def _values(self, start: int, stop: int) -> Iterator[dict[str, Any]]:
        for batch in self.rows.slice(start, stop - start).to_batches(max_chunksize=32):
            yield from batch.to_pylist()


class TextTable(ArrowTable):
    """Each row is kept as JSON, so that Arrow never forces one type on a column."""

    def __init__(self, name: str, digest: str, folder: Path, rows: pa.Table) -> None:
        super().__init__(name, digest, folder, rows)
        self.columns = tuple(pc.list_flatten(rows["new_keys"]).to_pylist())
        self.typed = json.loads(rows.schema.metadata[b"typed"])

    def records(self, start: int, stop: int) -> Iterator[Record]:
        for stored in self._values(start, stop):
            yield Record(f"line {stored['line']}", json.loads(stored["json"]), stored["fault"])

    def first_fault(self, rows: range) -> Record | None:
        faults = pc.indices_nonzero(self.rows["fault"].slice(rows.start, len(rows)).is_valid())
        if not len(faults):
            return None
        row = rows[faults[0].as_py()]
        return next(self.records(row, row + 1))


def open_file(path: Path, name: str, headers: Collection[str], image_folder: Path | None = None) -> ArrowTable:
    """A file is copied once into the cache as Arrow, which gives any row at once and outlives edits to the file."""
    contents, folder = file_digest(path), image_folder or path.parent
    copy = cache_folder("tables") / f"{digest(contents, path.suffixes, sorted(headers), code_digest())}.arrow"
    try:
        with path.open("rb") as raw:
            file = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            magic = file.read(64)
            file.seek(0)
            if magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
                return ArrowTable(name, contents, folder, _mapped(path))
            _refuse_other_formats(magic, name)
            parquet = magic.startswith(b"PAR1")
            with FileLock(copy.with_suffix(".lock")):
                if not is_intact(copy):
                    schema, batches = _from_parquet(file) if parquet else _from_text(file, path.name, name, headers)
                    with atomic_write(copy) as partial, pa.ipc.new_stream(str(partial), schema) as writer:
                        for batch in batches:
                            writer.write_batch(batch)
                    seal(copy)
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise UserError(f"{name} cannot be read: {error}. If it is damaged, save or copy it again.") from error
    return (ArrowTable if parquet else TextTable)(name, contents, folder, _mapped(copy))


def _refuse_other_formats(magic: bytes, name: str) -> None:
    if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f'{name} is a workbook or a zip archive. Save the sheet as "CSV UTF-8", or unpack the archive.')
    if magic.startswith(b"version https://git-lfs"):
        raise UserError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")


def _mapped(path: Path) -> pa.Table:
    source = pa.memory_map(str(path))
    as_file = source.read(6) == b"ARROW1"
    source.seek(0)
    return (pa.ipc.open_file if as_file else pa.ipc.open_stream)(source).read_all()


def _from_parquet(file: IO[bytes]) -> _Batches:
    source = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    return source.schema_arrow, source.iter_batches(_BATCH)


def _from_text(file: IO[bytes], file_name: str, name: str, headers: Collection[str]) -> _Batches:
    rows, typed = read_text_rows(file, file_name, name, headers)
    schema = pa.schema(_TEXT_COLUMNS, {"typed": json.dumps(typed)})
    stored = _stored(rows)
    batches = iter(lambda: list(itertools.islice(stored, _BATCH)), [])
    return schema, (pa.RecordBatch.from_pylist(batch, schema) for batch in batches)


def _stored(rows: NumberedRows) -> Iterator[dict[str, Any]]:
    keys: set[str] = set()
    for line, row in rows:
        try:
            if isinstance(row, BadRow):
                raise row
            if any(value not in (None, "") for value in row.values()):
                yield {"line": line, "json": _as_json(row), "new_keys": [key for key in row if key not in keys]}
                keys.update(row)
        except BadRow as error:
            yield {"line": line, "json": "{}", "fault": str(error).encode(errors="replace").decode()}


def _as_json(row: dict[str, Any]) -> bytes:
    try:
        text = json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise BadRow("the row has bytes that are not UTF-8, or half of a \\u surrogate pair") from error
    if len(text) > MAX_ROW_CHARS:
        raise BadRow(f"the row is over the limit of {MAX_ROW_CHARS:,} bytes")
    return text


def _decode_json(value: Any, kind: pa.DataType) -> Any:
    """`datasets` stores values of mixed types as JSON, at any depth."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        try:
            return json.loads(value)
        except ValueError:
            return value
    if pa.types.is_struct(kind):
        return {member.name: _decode_json(value[member.name], member.type) for member in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decode_json(item, kind.value_type) for item in value]
    return value
