"""JSON lines and JSON documents, in the shapes that pandas, `datasets` and other trainers write."""

import logging
from pathlib import Path
from typing import Any

from melrl.errors import require
from melrl.inputs.escapes import doubtful_command, restore_typed
from melrl.inputs.json_text import parse_json
from melrl.inputs.sizes import MAX_CELLS
from melrl.problems.cells import is_message
from melrl.problems.columns import KnownColumns, Rows
from melrl.problems.source import Source

logger = logging.getLogger("melrl")

_ESCAPES = {"n": "line break", "r": "line break", "t": "tab", "f": "form feed"}


def json_rows(lines: list[str], path: Path, source: Source) -> Rows:
    """JSON lines or one JSON document, whatever the suffix says."""
    known = KnownColumns(source)
    if _are_json_lines(lines):
        numbered = enumerate(map(str.rstrip, lines), start=1)
        rows: Rows = ((number, parse_json(line, path, number)) for number, line in numbered if line)
    else:
        is_empty = not any(map(str.strip, lines))
        rows = enumerate([] if is_empty else _records(parse_json("".join(lines), path), path, known), start=1)
    if source.as_is:
        yield from rows
        return
    # A file with no doubled backslash may come from someone who does not know to double them.
    doubts: list[str] | None = None if any("\\\\" in line for line in lines) else []
    for number, row in rows:
        if isinstance(row, dict):
            row = {name: _restored(cell, doubts) if known.is_read(name) else cell for name, cell in row.items()}
        else:
            row = _restored(row, doubts)
        if doubts:
            logger.warning(
                "%s, row %d: %s is read as a %s and `%s`. If it is LaTeX, double every backslash.",
                *(path, number, doubts[0], _ESCAPES[doubts[0][1]], doubts[0][2:]),
            )
            doubts = None
        yield number, row


def _restored(cell: Any, doubts: list[str] | None) -> Any:
    if isinstance(cell, dict):
        return {key: _restored(value, doubts) for key, value in cell.items()}
    if isinstance(cell, list):
        return [_restored(item, doubts) for item in cell]
    # The other escapes are restored in cells from any source.
    if isinstance(cell, str) and ("\n" in cell or doubts is not None):
        cell = restore_typed(cell)
        if doubts is not None and (command := doubtful_command(cell)):
            doubts.append(command)
    return cell


def _are_json_lines(lines: list[str]) -> bool:
    """Whether the first two lines that hold anything each open a value of their own."""
    filled = filter(None, map(str.strip, lines))
    first, second = next(filled, ""), next(filled, "")
    if first.startswith("{"):
        return first != "{" and not first.endswith("[") and second.startswith("{")
    return first.startswith("[") and first.endswith("]") and second.startswith("[")


def _records(document: Any, path: Path, known: KnownColumns) -> list[Any]:
    if isinstance(document, list):
        return [document] if _is_chat(document) and known.count(document[0]) == 0 else document
    if not isinstance(document, dict) or not document:
        return [document]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):  # pandas' orient="split"
        names, rows = list(map(str, document["columns"])), document["data"]
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in rows]
    if all(isinstance(cells, dict) and "".join(cells).isdigit() for cells in document.values()):  # pandas' default
        by_label: dict[str, dict[str, Any]] = {}
        for name, cells in document.items():
            for label, cell in cells.items():
                by_label.setdefault(label, {})[name] = cell
        return list(by_label.values())
    if known.count(document):
        asked = [cells for name, cells in document.items() if known.role(name) == "question"]
        if asked and all(isinstance(cells, list) and not _is_chat(cells) for cells in asked):
            if all(isinstance(cell, dict) for cell in asked[0]):  # {"questions": [{...}, {...}]}
                return _only_list(document, path)
            return _by_columns(document, path)
        return [document]
    inner = [value for value in document.values() if isinstance(value, dict) and known.count(value)]
    if len(inner) == len(document) and not all(isinstance(cells, list) for cells in inner[0].values()):
        return inner  # records under their ids
    return _records(inner[0], path, known) if len(inner) == 1 else _only_list(document, path)


def _is_chat(items: list[Any]) -> bool:
    return bool(items) and all(map(is_message, items))


def _only_list(document: dict[str, Any], path: Path) -> list[Any]:
    """The list of records under a key such as `data`. With none, the document is one record."""
    lists = [
        key
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict | list)
    ]
    require(len(lists) < 2, f"{path} holds several lists ({', '.join(lists):.400}). Save each as a file of its own.")
    return document[lists[0]] if lists else [document]


def _by_columns(document: dict[str, Any], path: Path) -> list[dict[str, Any]]:
    columns = {name: cells for name, cells in document.items() if isinstance(cells, list)}
    lengths = ", ".join(f"`{name}` has {len(cells):,}" for name, cells in columns.items())
    require(
        len(set(map(len, columns.values()))) == 1,
        f"{path} holds a list for each column, but they differ in length: {lengths:.400}.",
    )
    require(
        len(document) * max(map(len, columns.values())) <= MAX_CELLS,
        f"{path} holds more than {MAX_CELLS:,} cells, which is the limit. Save it as JSON lines.",
    )
    return [document | dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
