"""Which column of a table plays which part."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from swiftrl.config.methods import DataKind
from swiftrl.data.faults import BadRow
from swiftrl.data.spreadsheets import plain_name
from swiftrl.data.tables import Table
from swiftrl.data.turns import is_transcript
from swiftrl.messages import UserError

# For each part, the names it goes by. A later tuple counts only where no name of an earlier one is present.
NAMES: dict[str, tuple[tuple[str, ...], ...]] = {
    "prompt": (
        ("prompt", "problem", "question", "query", "instruction", "messages", "conversations", "conversation"),
        ("input",),
    ),
    "input": (),
    "system": (("system", "system_prompt"),),
    "history": (("history",),),
    "images": (("images", "image", "image_path", "image_paths", "image_file", "image_url", "img", "picture"),),
    "answer": (
        ("answer",),
        ("ground_truth", "final_answer", "gold", "expected_answer"),
        ("solution", "target", "reference"),
        ("output", "response", "label"),
    ),
    "chosen": (("chosen", "chosen_response", "response_chosen"),),
    "rejected": (("rejected", "rejected_response", "response_rejected"),),
    "responses": (("responses", "completions"),),
    "scores": (("scores", "rewards"),),
}
_SAMPLE = 64
_PICTURE_FILES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")


@dataclass(frozen=True)
class Layout:
    name: str
    parts: Mapping[str, tuple[str, ...]]
    """The columns that each part is read from; a row uses whichever of them it has."""
    others: tuple[str, ...]
    """The columns that reach reward functions."""
    note: str = ""
    warning: str = ""

    def __str__(self) -> str:
        read = ", ".join(f"{part} <- {' or '.join(columns)}" for part, columns in self.parts.items())
        return f"{self.name}: {read}" + (f"; {self.note}" if self.note else "")

    def value(self, values: Mapping[str, Any], part: str) -> Any:
        columns = self.parts.get(part, ())
        found = [(column, _lookup(values, column)) for column in columns]
        filled = [(column, value) for column, value in found if not is_blank(value)]
        if any(value != filled[0][1] for _, value in filled[1:]):
            options = " or ".join(f"data.columns.{part}={_quoted(column)}" for column, _ in filled)
            raise BadRow(
                f"{' and '.join(repr(column) for column, _ in filled)} could each be the {part}; set {options}"
            )
        return filled[0][1] if filled else next((value for _, value in found if isinstance(value, str | list)), None)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def header_names(chosen: Mapping[str, str]) -> set[str]:
    """The names by which a spreadsheet's header is known."""
    known = {name for tiers in NAMES.values() for names in tiers for name in names}
    return known | {plain_name(column) for column in chosen.values()}


def detect(table: Table, chosen: Mapping[str, str], kind: DataKind) -> Layout:
    """`chosen` is data.columns."""
    records = list(table.records(0, min(_SAMPLE, len(table))))
    rows = [record.values for record in records if not record.fault]
    if not table.columns:
        cause = f" {records[0].place}: {records[0].fault}. No row of it can be read" if records else " has no rows"
        raise UserError(f"{table.name}{cause}.")
    given = {part: _given_column(table, rows, part, column) for part, column in chosen.items()}
    taken = {column for columns in given.values() for column in columns}

    def named(*names: str) -> tuple[str, ...]:
        return tuple(c for name in names for c in table.columns if plain_name(c) == name and c not in taken)

    def first(columns: tuple[str, ...]) -> Any:
        return next((value for row in rows for c in columns if not is_blank(value := _lookup(row, c))), None)

    parts = {part: next(filter(None, (named(*names) for names in tiers)), ()) for part, tiers in NAMES.items()}
    parts |= given
    found: dict[str, tuple[str, ...]] = {}
    name = None
    if any(plain_name(column) == "instruction" for column in parts["prompt"]):
        name, found["input"] = "Alpaca", named("input")
    if named("reward_model") and first(truth := (f"{named('reward_model')[0]}.ground_truth",)) is not None:
        name, found["answer"], found["prompt"] = "verl", truth, named("prompt") or parts["prompt"]
    if parts["rejected"] and not parts["chosen"]:
        name, found["chosen"] = "ms-swift", named("response")
    elif parts["rejected"] and len(parts["prompt"]) > 1 and first(named("messages")) == first(parts["chosen"]):
        name, found["prompt"] = "UltraFeedback", tuple(c for c in parts["prompt"] if c not in named("messages"))
    if parts["scores"] and not parts["responses"] and named("text"):
        name, found["responses"] = "APO", named("text")
    if unpaired := bool(named("completion") and named("label") and not parts["rejected"]):
        name, found["answer"] = "unpaired", tuple(c for c in parts["answer"] if c not in named("label"))
    if not parts["images"] and _names_picture(first(named("file_name"))):
        found["images"] = named("file_name")
    parts = {part: columns for part, columns in (parts | found | given).items() if columns}

    pair = "rejected" in parts and ("chosen" in parts or isinstance(first(parts.get("prompt", ())), list | str))
    ranked = "responses" in parts and "scores" in parts
    if "prompt" not in parts and not (pair or name == "APO"):
        raise UserError(
            f"{table.name}: no column holds the prompt. Found {_listed(table)}. "
            f"Name it, as in data.columns.prompt={_quoted(table.columns[0])}."
        )
    if kind != "prompts" and not (pair or ranked):
        raise UserError(_no_preferences(table, parts, unpaired))
    ranked = ranked and (kind == "ranked" or not pair)
    unused = {"chosen", "rejected"} if ranked else {"responses", "scores"}
    if kind == "prompts" and "prompt" in parts and not isinstance(first(parts.get("chosen", ())), list):
        unused = {"chosen", "rejected", "responses", "scores"}
    parts = {part: columns for part, columns in parts.items() if part not in unused}
    if kind != "prompts" and "answer" in parts:
        parts["answer"] = parts["answer"][:1]

    prompt, side = first(parts.get("prompt", ())), first(parts.get("chosen", ()))
    notes = []
    if "prompt" not in parts:
        notes.append("the prompt is what comes before <sep>" if ranked else "the prompt is what both sides share")
        name = name or ("HH transcript" if isinstance(side, str) and is_transcript(side) else "implicit")
    elif isinstance(prompt, list):
        name = name or ("ShareGPT" if isinstance(prompt[0], dict) and "from" in prompt[0] else "conversational")
        if kind == "prompts" or "chosen" not in parts:
            role = "chosen" if kind != "prompts" else "left out" if "answer" in parts else "the answer"
            notes += [] if ranked else [f"a closing assistant turn is {role}"]
    if kind == "pairs" and ranked:
        notes.append("best against worst")
    hidden = {column for part in ("prompt", "images") for column in parts.get(part, ())}
    others = tuple(column for column in table.columns if column not in hidden)
    warning = ""
    if "images" not in parts | given and (odd := [c for c in others if _names_picture(first((c,)))]):
        warning = f"{table.name}: {odd[0]!r} is not read as images. If it should be, set data.columns.images={odd[0]}."
    shape = "ranked responses" if ranked else "pairs" if pair else "prompts"
    layout = Layout(f"{name or 'plain'} {shape}", parts, others, "; ".join(notes), warning)
    try:
        for row in rows:
            for part in parts:
                layout.value(row, part)
    except BadRow as error:
        raise UserError(f"{table.name}: {error}.") from error
    return layout


def _given_column(table: Table, rows: list[dict[str, Any]], part: str, column: str) -> tuple[str, ...]:
    if part not in NAMES:
        swapped = f" It is written ours: theirs, so try data.columns.{column}={part}." if column in NAMES else ""
        raise UserError(f"data.columns.{part} is not a part of a row. The parts are {', '.join(NAMES)}.{swapped}")
    if column in table.columns or any(_lookup(row, column) is not None for row in rows):
        return (column,)
    if column.lower() in ("", "none"):
        return ()
    if same := tuple(other for other in table.columns if plain_name(other) == plain_name(column)):
        return same
    # In a list of sources, or an evaluation set, another file may be the one that needs the setting.
    if NAMES[part] and (own := tuple(other for other in table.columns if plain_name(other) == part)):
        near = difflib.get_close_matches(column, [other for other in table.columns if other not in own], n=1)
        if not near:
            return own
    raise UserError(f"data.columns.{part}={column}: {table.name} has no such column. Found {_listed(table)}.")


def _no_preferences(table: Table, parts: Mapping[str, tuple[str, ...]], unpaired: bool) -> str:
    needed = "This trainer compares responses to one prompt: it needs chosen and rejected, or responses and scores."
    if unpaired:
        return f"{table.name} is unpaired (one completion a row, with a label), so it has no pairs. {needed}"
    half = next((part for part in ("chosen", "rejected", "responses", "scores") if part in parts), None)
    return (
        f"{table.name} has {f'{half} but not its other half' if half else 'only prompts'}: found {_listed(table)}. "
        f"{needed} If they have other names, set data.columns.chosen=... and data.columns.rejected=...; "
        "grpo, papo and ppo train on prompts alone."
    )


def _lookup(values: Any, column: str) -> Any:
    """A column, or with dots a field inside one."""
    if not isinstance(values, Mapping):
        return None
    if column in values or "." not in column:
        return values.get(column)
    outer, _, inner = column.partition(".")
    return _lookup(values.get(outer), inner)


def _names_picture(value: Any) -> bool:
    value = value[0] if isinstance(value, list) else value
    if isinstance(value, str):
        return value.lower().endswith(_PICTURE_FILES) or value.startswith("data:image/")
    return isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value)


def _listed(table: Table) -> str:
    return "the columns " + ", ".join(repr(column[:40]) for column in table.columns[:20])


def _quoted(column: str) -> str:
    return column if column.isidentifier() else repr(column)
