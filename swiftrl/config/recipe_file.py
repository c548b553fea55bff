"""Reads a YAML file as people save it, and writes one that reads back the same."""

import re
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from swiftrl.config.scalars import needs_quotes
from swiftrl.config.schema import Kind
from swiftrl.config.tree import Branch, Leaf, Tree
from swiftrl.messages import UserError, log

MAX_BYTES = 2**20
MAX_VALUES = 50_000
NULL, MERGE, TEXT = (f"tag:yaml.org,2002:{name}" for name in ("null", "merge", "str"))
INDENT = re.compile(r"^[ \t\xa0]+(?=[^\s#])", re.MULTILINE)


def read_recipe(path: Path, kind: Kind, rank: int) -> Branch:
    try:
        document = _parse(_read_text(path), path)
        tree = {} if document is None else _Reader(path, rank).read(document, kind)
    except RecursionError:
        raise UserError(f"{path}: nested too deeply, or an alias contains itself.") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path}: a recipe is made of `key: value` lines, with a space after each colon.")
    return tree


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}).") from None
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path}: over 1 MB, so it is no recipe. Data goes in data.train.")
    text = raw.decode("utf-8-sig", errors="replace")
    if "\0" in text or text.count("\ufffd") > raw.count("\ufffd".encode()):
        from charset_normalizer import from_bytes

        match = from_bytes(raw, cp_isolation=["utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]).best()
        if match is None:
            raise UserError(f"{path}: not text in a known encoding. Save it as UTF-8.")
        if not match.encoding.startswith("utf"):
            log.warning("%s is not UTF-8, and is read as Windows-1252. If that is wrong, save it as UTF-8.", path)
        text = str(match)
    return re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff").rstrip("\x1a"))


def _parse(text: str, path: Path) -> yaml.Node | None:
    # libyaml allows tabs after a colon and at the end of a line, as the YAML standard does.
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    if max(text.count("[") - text.count("]"), text.count("{") - text.count("}")) > 1000 or re.search(
        r"[\[{]{200}", text
    ):
        raise RecursionError
    text = INDENT.sub(lambda indent: indent[0].replace("\xa0", " "), text)
    try:
        try:
            return yaml.compose(text, loader)
        except yaml.MarkedYAMLError:
            if "\t" not in text:
                raise
            return yaml.compose(_without_tab_indents(text, path), loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(
            f"{path} line {line}: not valid YAML ({error.problem}). Check the indentation, and put text that has "
            "a backslash, `: ` or a leading `{` in single quotes."
        ) from None
    except yaml.YAMLError:
        raise UserError(f"{path}: holds control characters, so it is not a YAML text file.") from None


def _without_tab_indents(text: str, path: Path) -> str:
    indents = list(INDENT.finditer(text))
    tabbed = [indent for indent in indents if "\t" in indent[0]]
    if tabbed and any(indent[0].startswith(" ") for indent in indents):
        line = text.count("\n", 0, tabbed[0].start()) + 1
        raise UserError(f"{path} line {line}: indented with a tab, and other lines with spaces. Use only spaces.")
    return re.sub(r"^[ \t]+", lambda indent: indent[0].expandtabs(4), text, flags=re.MULTILINE)


class _Reader:
    def __init__(self, path: Path, rank: int) -> None:
        self.path, self.rank, self.values = path, rank, count()

    def read(self, node: yaml.Node, kind: Kind) -> Tree:
        if next(self.values) > MAX_VALUES:
            raise UserError(f"{self.path}: its aliases expand to over {MAX_VALUES} values.")
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise UserError(f"{self.where(node)}: YAML tags are not supported. Quote text that starts with `!`.")
        if isinstance(node, yaml.MappingNode):
            return self.read_map(node, kind)
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, kind.item) for item in node.value]
        if node.tag != NULL:
            return Leaf(node.value, not node.style, self.where(node), self.rank)
        # A heading with nothing under it changes nothing; only a spelled-out null removes.
        if not node.value and (kind.section or kind.is_map) and not kind.nullable:
            return {}
        return Leaf(None, False, self.where(node), self.rank)

    def read_map(self, node: yaml.MappingNode, kind: Kind) -> Branch:
        inherited: Branch = {}
        branch: Branch = {}
        seen: dict[str, int] = {}
        for name_node, value in node.value:
            name = name_node.value
            if name_node.tag == MERGE:
                sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
                if not all(isinstance(source, yaml.MappingNode) for source in sources):
                    raise UserError(f"{self.where(name_node)}: `<<` takes an alias of a map.")
                for source in reversed(sources):
                    inherited |= self.read_map(source, kind)
                continue
            if not isinstance(name, str):
                raise UserError(f"{self.where(name_node)}: text that starts with `{{` must be in quotes.")
            if name in seen:
                raise UserError(f"{self.where(name_node)}: {name} is given twice, also on line {seen[name]}. Keep one.")
            seen[name] = name_node.start_mark.line + 1
            key = tuple(name.split(".")) if kind.section else (name,)
            entry = self.read(value, kind.at(key))
            for part in reversed(key[1:]):
                entry = {part: entry}
            self.add(branch, key[0], entry, name_node)
        return inherited | branch

    def add(self, branch: Branch, name: str, entry: Tree, node: yaml.Node) -> None:
        """Joins `optim.lr: ...` with the rest of its section."""
        present = branch.setdefault(name, entry)
        if present is entry:
            return
        if not (isinstance(present, dict) and isinstance(entry, dict)):
            raise UserError(f"{self.where(node)}: {name} is given twice. Keep one.")
        for child, value in entry.items():
            self.add(present, child, value, node)

    def where(self, node: yaml.Node) -> str:
        return f"{self.path} line {node.start_mark.line + 1}"


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Only double quotes keep the rarer line breaks, and leading no-break spaces, as they are.
        style = '"' if not text.isprintable() else "'" if needs_quotes(text) else None
        return self.represent_scalar(TEXT, text, style)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_recipe(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=MAX_BYTES)
