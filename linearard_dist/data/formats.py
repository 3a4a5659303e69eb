"""One streaming reader per file format."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from linearard_dist.config.data import Data
from linearard_dist.data.decoding import MAX_RECORD_CHARS, check_decoded, lines_of, open_bytes, open_text, too_long
from linearard_dist.data.documents import DEFAULT_COLUMNS, Document, fold, from_cell, from_rows, pick_column
from linearard_dist.errors import InputError, first_line

PIECE_CHARS = 1 << 18
HEADER_LINES = 50
SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


def read_text(path: Path, data: Data) -> Iterator[Document]:
    """The file is one document. It comes in pieces that are cut before a space, where tokenizers cut too."""
    with open_text(path, data.encoding) as file:
        held, line = "", 1
        while chunk := file.read(PIECE_CHARS):
            for offset, text in enumerate([] if chunk.isascii() else chunk.split("\n")):
                check_decoded(text, f"{path}, line {line + offset}")
            if "\0" in chunk:
                raise InputError(f"{path}: holds zero bytes, so it is not text: remove it, or set data.encoding")
            line += chunk.count("\n")
            if held.strip():
                cut = len(held[: held.rstrip().rfind(" ") + 1].rstrip()) or len(held)
                yield Document(held[:cut], str(path), continues=True)
                held = held[cut:] + chunk
            else:
                held = chunk.lstrip()
        if held.strip():
            yield Document(held.rstrip(), str(path))


def _json_values(file: TextIO, path: Path) -> Iterator[tuple[Any, str]]:
    """The records of a JSON array or of JSON Lines, each with the line on which it starts."""
    decode = json.JSONDecoder().raw_decode
    buffer, start, line, ended = file.read(PIECE_CHARS), 0, 1, False
    if in_array := bool(opening := re.match(r"\s*\[(?!\s*\d)", buffer)):
        start, line = opening.end(), 1 + opening[0].count("\n")  # type: ignore[union-attr, index]
    while True:
        gap = _BETWEEN_RECORDS.match(buffer, start)[0]  # type: ignore[index]
        start, line = start + len(gap), line + gap.count("\n")
        where = f"{path}, line {line}"
        if in_array and buffer.startswith("]", start):
            start, in_array = start + 1, False
            continue
        if ended and start == len(buffer):
            if in_array:
                raise InputError(f"{where}: the file ends inside a JSON array: it may have been cut short")
            return
        try:
            value, end = decode(buffer, start)
        except json.JSONDecodeError as error:
            cut_short = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 8
            if ended or not cut_short:
                raise InputError(f"{where}: broken JSON ({error.msg}): mend or remove that record") from None
            if len(buffer) - start > MAX_RECORD_CHARS:
                raise too_long(where) from None
            more = file.read(max(PIECE_CHARS, len(buffer) - start))
            buffer, start, ended = buffer[start:] + more, 0, not more
        except (RecursionError, ValueError):
            raise InputError(f"{where}: too deeply nested, or a number is too long: mend that record") from None
        else:
            yield value, where
            start, line = end, line + buffer.count("\n", start, end)


def _unwrap(value: Any, where: str, data: Data) -> Iterator[tuple[Any, str]]:
    """{"data": [record, ...]} stands for its records."""
    columns = {fold(data.column)} if data.column else set(DEFAULT_COLUMNS)
    if isinstance(value, dict) and not columns & set(map(fold, value)):
        tables = [rows for rows in value.values() if isinstance(rows, list) and rows and isinstance(rows[0], dict)]
        if len(tables) == 1:
            yield from ((row, f"{where}, record {number}") for number, row in enumerate(tables[0], 1))
            return
    yield value, where


def read_json(path: Path, data: Data) -> Iterator[Document]:
    with open_text(path, data.encoding) as file:
        rows = (row for value, where in _json_values(file, path) for row in _unwrap(value, where, data))
        yield from from_rows(rows, data.column)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _find_header(lines: list[str], path: Path, data: Data) -> tuple[int, str]:
    """(line index, separator) of the first line that names the column. Titles above it are passed over."""
    columns = {fold(data.column)} if data.column else set(DEFAULT_COLUMNS)
    for index, line in enumerate(lines):
        for separator in SEPARATORS:
            cells = _cells(line, separator)
            if columns & set(map(fold, cells)):
                return index, separator if len(cells) > 1 else _NO_SEPARATOR
    first = next((line.strip()[:120] for line in lines if line.strip()), "")
    raise InputError(
        f"{path}: none of the first {HEADER_LINES} lines is a header with a column '{data.column or 'text'}'. "
        f"Add a header, or set data.column. The file begins: {first}"
    )


def read_csv(path: Path, data: Data) -> Iterator[Document]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    with open_text(path, data.encoding) as file:
        lines = lines_of(file, path)
        head = list(itertools.islice(lines, HEADER_LINES))
        above, separator = _find_header(head, path, data)
        rows = csv.reader(itertools.chain(head[above:], lines), delimiter=separator, skipinitialspace=True, strict=True)
        where = f"{path}, line {above + 1}"
        try:
            header = next(rows)
            width = max(index for index, name in enumerate(header) if name.strip()) + 1
            column = pick_column(header, data.column, where)
            index = header.index(column)
            where = f"{path}, line {above + rows.line_num + 1}"
            for row in rows:
                if row != header and any(cell.strip() for cell in row):
                    if len(row) <= index or any(cell.strip() for cell in row[len(header) :]):
                        raise InputError(
                            f"{where}: {len(row)} cells under a header of {width}: "
                            f"put quotes around text that holds {separator!r} or a line break"
                        )
                    yield from from_cell(row[index], column, where)
                where = f"{path}, line {above + rows.line_num + 1}"
        except csv.Error as error:
            raise InputError(f"{where}: broken CSV ({error}): check the quotes in that row") from None


def read_columnar(path: Path, data: Data) -> Iterator[Document]:
    """Parquet, and both of Arrow's layouts."""
    import pyarrow
    import pyarrow.parquet

    with open_bytes(path) as stream:
        magic = stream.peek(6)
        if path.suffix.lower() in COMPRESSED:
            stream = io.BytesIO(stream.read())  # these formats need random access
        try:
            if magic.startswith(b"PAR1"):
                table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20)
                column = pick_column(table.schema_arrow.names, data.column, str(path))
                batches = table.iter_batches(16, columns=[column])
            else:
                table = (
                    pyarrow.ipc.open_file(stream) if magic.startswith(b"ARROW1") else pyarrow.ipc.open_stream(stream)
                )
                column = pick_column(table.schema.names, data.column, str(path))
                is_file = hasattr(table, "get_batch")
                batches = map(table.get_batch, range(table.num_record_batches)) if is_file else table
            for number, cell in enumerate((cell for batch in batches for cell in batch[column]), 1):
                yield from from_cell(cell.as_py(), column, f"{path}, row {number}")
        except pyarrow.ArrowException as error:
            raise InputError(f"{path}: not a readable Parquet or Arrow file ({first_line(error)})") from None


COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
READERS: dict[str, Callable[[Path, Data], Iterator[Document]]] = {
    **dict.fromkeys((".txt", ".text", ".md"), read_text),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    **dict.fromkeys((".csv", ".tsv"), read_csv),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), read_columnar),
}


def extension(path: Path) -> str:
    """The extension that names the format: `.jsonl` for `Books.JSONL.gz`."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()
