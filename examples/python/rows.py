"""What a schema demands of rows, and how a change carries them to the next schema. Nothing here is stored."""

import re
from collections.abc import Sequence
from decimal import Decimal

from metasrv.v1.region_pb2 import RegionChange, RegionColumn, RegionKey, RegionRow, RegionSchema
from metasrv.v1.value_pb2 import DataType, Expr

# PostgreSQL's text form of each value, or None for null.
Row = list[str | None]

INTEGER_BITS = {"smallint": 16, "integer": 32, "bigint": 64}
TEXTS = ("text", "character varying")


class MisfitError(Exception):
    """A row does not fit a schema."""

    def __init__(self, reason: str, column: str | None = None) -> None:
        super().__init__(f'column "{column}": {reason}' if column else reason)
        self.reason, self.column = reason, column


def from_message(row: RegionRow) -> Row:
    return [cell.text if cell.HasField("text") else None for cell in row.cells]


def to_message(row: Row) -> RegionRow:
    return RegionRow(cells=[{"text": text} for text in row])


def upsert(schema: RegionSchema, rows: list[Row], new_rows: list[Row]) -> list[Row]:
    rows = rows + [_fit_row(schema, row) for row in new_rows]
    if schema.HasField("primary_key"):
        rows = list({_key_of(schema, schema.primary_key, row): row for row in rows}.values())
    return _require_unique(schema, rows)


def changed(schema: RegionSchema, rows: list[Row], change: RegionChange, first_values: Sequence[int]) -> list[Row]:
    """The rows after `change`. Without first values, as in a first prepare, it tries the fills from 1."""
    target, result = change.target, []
    old_types = {column.id: column.type for column in schema.columns}
    sources = {source.column_id: source.expr for source in change.sources}
    for number, row in enumerate([] if change.truncate else rows):
        by_id = {column.id: text for column, text in zip(schema.columns, row, strict=True)}
        by_name = {column.name: text for column, text in zip(schema.columns, row, strict=True)}
        for position, fill in enumerate(change.serial_fills):
            by_id[fill.column_id] = str((first_values[position] if first_values else 1) + number * fill.increment)
        for column in target.columns:
            if column.id in sources:
                by_id[column.id] = _evaluate(sources[column.id], by_name, column)
            elif column.id in old_types:
                by_id[column.id] = _cast(by_id[column.id], old_types[column.id], column)
        result.append(_fit_row(target, [by_id.get(column.id) for column in target.columns]))

    wanted = set(change.skip_conflicts.column_ids)
    skipping = [
        key for key in _keys(target) if change.HasField("skip_conflicts") and wanted in (set(), set(key.column_ids))
    ]
    for row in (_fit_row(target, from_message(message)) for message in change.insert):
        if not any(_has_duplicate(target, key, [*result, row]) for key in skipping):
            result.append(row)
    return _require_unique(target, result)


def _fit_row(schema: RegionSchema, row: Row) -> Row:
    if len(row) != len(schema.columns):
        raise MisfitError(f"the row has {len(row)} values for {len(schema.columns)} columns")
    return [_fit(column, text) for column, text in zip(schema.columns, row, strict=True)]


def _fit(column: RegionColumn, text: str | None) -> str | None:
    """Checks integers, lengths and enums. A value of any other type is kept as it came."""
    kind = column.type
    if text is None:
        if column.not_null:
            raise MisfitError("null value violates NOT NULL", column.name)
    elif kind.array:
        pass
    elif bits := INTEGER_BITS.get(kind.name):
        if not re.fullmatch(r"[-+]?[0-9]{1,19}", text) or not -(2 ** (bits - 1)) <= int(text) < 2 ** (bits - 1):
            raise MisfitError(f"{text!r} is not a valid {kind.name}", column.name)
        return str(int(text))
    elif kind.name in ("character varying", "character") and kind.modifiers and len(text) > kind.modifiers[0]:
        raise MisfitError(f"the value is longer than {kind.modifiers[0]} characters", column.name)
    elif kind.HasField("enum_type") and text not in kind.enum_type.labels:
        raise MisfitError(f"{text!r} is not a label of its enum", column.name)
    return text


def _cast(text: str | None, old: DataType, column: RegionColumn) -> str | None:
    new = column.type
    if text is None or old == new:
        return text
    if not old.array and not new.array:
        if old.enum_type.id == new.enum_type.id != 0:
            was_relabelled = len(old.enum_type.labels) == len(new.enum_type.labels)
            return new.enum_type.labels[list(old.enum_type.labels).index(text)] if was_relabelled else text
        if {old.name, new.name} <= {*INTEGER_BITS, *TEXTS}:
            return text
    raise MisfitError("this datanode casts only between integers and texts", column.name)


def _evaluate(expr: Expr, row: dict[str, str | None], column: RegionColumn) -> str | None:
    match expr.WhichOneof("kind"):
        case "null":
            return None
        case "boolean":
            return "t" if expr.boolean else "f"
        case "number":
            return expr.number
        case "string":
            return expr.string
        case "column" if column.type.name in INTEGER_BITS:
            return row[expr.column]
        case "cast" if expr.cast.resolved.name == column.type.name:
            return _evaluate(expr.cast.expr, row, column)
    raise MisfitError("this datanode evaluates only constants", column.name)


def _keys(schema: RegionSchema) -> list[RegionKey]:
    """The keys, and the unique indexes that have no expression and no predicate."""
    keys = [schema.primary_key, *schema.unique_keys] if schema.HasField("primary_key") else [*schema.unique_keys]
    for index in schema.indexes:
        if index.unique and not index.HasField("predicate") and not any(key.HasField("expr") for key in index.keys):
            column_ids = [key.column_id for key in index.keys]
            keys.append(RegionKey(name=index.name, column_ids=column_ids, nulls_not_distinct=index.nulls_not_distinct))
    return keys


def _key_of(schema: RegionSchema, key: RegionKey, row: Row) -> tuple[str | Decimal | None, ...]:
    cells = [
        (column.type, text) for column, text in zip(schema.columns, row, strict=True) if column.id in key.column_ids
    ]
    # 1.0 equals 1.00.
    return tuple(Decimal(text) if text and _is_decimal(kind, text) else text for kind, text in cells)


def _is_decimal(kind: DataType, text: str) -> bool:
    return kind.name == "numeric" and re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text) is not None


def _has_duplicate(schema: RegionSchema, key: RegionKey, rows: list[Row]) -> bool:
    values = [_key_of(schema, key, row) for row in rows]
    values = [value for value in values if key.nulls_not_distinct or None not in value]
    return len(set(values)) < len(values)


def _require_unique(schema: RegionSchema, rows: list[Row]) -> list[Row]:
    for key in _keys(schema):
        if _has_duplicate(schema, key, rows):
            first = next(column.name for column in schema.columns if column.id == key.column_ids[0])
            raise MisfitError(f'duplicate key value violates unique constraint "{key.name}"', first)
    return rows
