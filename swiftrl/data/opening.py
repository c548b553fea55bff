"""From a set's settings to its tables, each with a reader. Imports no torch."""

from collections.abc import Iterable, Iterator

from swiftrl.config.methods import SftSettings, teacher_of
from swiftrl.config.sections.data import SetEntry
from swiftrl.config.settings import Settings
from swiftrl.data.dataset import TableSlice
from swiftrl.data.files.archives import is_archive, unpacked
from swiftrl.data.files.formats import Table, open_file
from swiftrl.data.files.hub import open_hub
from swiftrl.data.files.sources import Source, resolve
from swiftrl.data.rows.layout.columns import header_names
from swiftrl.data.rows.reader import RowReader
from swiftrl.data.tasks import TASKS
from swiftrl.messages import UserError


def open_set(entry: SetEntry, settings: Settings, has_template: bool, hub: bool = True) -> list[TableSlice]:
    """Without `hub`, its sources on the hub are left out."""
    try:
        parts = list(_parts(entry, settings, has_template, hub))
    except UserError as error:
        raise UserError(_with_own_keys(str(error), entry)) from error
    if not parts and (hub or not uses_hub(entry)):
        raise UserError(f"{entry.title} selects no rows: {entry.own.path}. Check the file and any slice.")
    return parts


def uses_hub(entry: SetEntry) -> bool:
    return any(source.hub for source in resolve(entry.own.path, entry.for_eval))


def layout_warnings(parts: Iterable[TableSlice]) -> Iterator[str]:
    for reader, _, entry in parts:
        for warning in reader.layout.warnings:
            yield f"{reader.table.name}: {_with_own_keys(warning, entry)}."


def _with_own_keys(message: str, entry: SetEntry) -> str:
    """A named set's fault is mended there, not for all the sets."""
    if entry.name:
        message = message.replace("data.columns", f"{entry.title}.columns")
    return message.replace("data.prompt_template", entry.key_of("prompt_template"))


def _parts(entry: SetEntry, settings: Settings, has_template: bool, hub: bool) -> Iterator[TableSlice]:
    for source in resolve(entry.own.path, entry.for_eval):
        if source.hub and not hub:
            continue
        tables = _tables(source, entry, settings)
        if not any(map(len, tables)):
            raise UserError(f"{entry.title}: {source.text} has no rows.")
        root = entry.data.image_root or ""
        images = unpacked(root, source, entry.key_of("image_root")) if is_archive(root) else None
        wanted, offset = source.rows(sum(map(len, tables))), 0
        for table in tables:
            if rows := range(max(wanted.start - offset, 0), min(wanted.stop - offset, len(table))):
                last_turn = isinstance(settings.trainer, SftSettings) and settings.trainer.turns == "last"
                kind, teacher = settings.trainer.data_kind, teacher_of(settings.trainer)
                reader = RowReader(table, entry.data, kind, has_template, last_turn, teacher, images)
                yield TableSlice(reader, rows, entry)
            offset += len(table)


def _tables(source: Source, entry: SetEntry, settings: Settings) -> list[Table]:
    if source.builtin:
        return [TASKS[source.builtin](source.split or "train", settings.trainer.data_kind)]
    if source.hub:
        return [open_hub(source, entry.for_eval)]
    headers = header_names(entry.data.columns)
    return [open_file(path, source.name or str(path), headers, source.image_folder) for path in source.files]
