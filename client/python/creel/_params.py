"""A sweep's parameters, as a job file has them."""

from __future__ import annotations

import csv
import io
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, Union

from ._spec import text_of

# Each name's values, for every combination of them; or else a mapping for each task.
Params = Union[Mapping[str, Any], Iterable[Mapping[str, Any]]]

MAX_ROWS_BYTES = 16 << 20


def params_fields(params: Params) -> tuple[dict[str, Any], list[str], int]:
    """A group's fields, the parameters' names, and the number of tasks."""
    if isinstance(params, Mapping):
        fields, tasks = {}, 1
        for name in _checked(params):
            fields[name], count = _values(name, params[name])
            tasks *= count
        return {"params": fields}, list(params), tasks
    rows = list(params)
    if not rows or not all(isinstance(row, Mapping) and row for row in rows):
        raise ValueError(
            "params is a dict of each name's values, or a list of a dict for each task"
        )
    names, table = _checked(rows[0]), io.StringIO()
    writer = csv.writer(table)
    writer.writerow(names)
    for at, row in enumerate(rows):
        if set(row) != set(names):
            raise ValueError(f"params[{at}] has the names {list(row)}, and the first has {names}")
        cells = [text_of(row[name], f"params[{at}][{name!r}]") for name in names]
        # The master trims each cell, and drops empty rows.
        if not any(cells) or any(cell != cell.strip() for cell in cells):
            raise ValueError(f"params[{at}] has only empty values, or one with space around it")
        writer.writerow(cells)
    if len(table.getvalue().encode()) > MAX_ROWS_BYTES:
        raise ValueError(f"params pass the limit of {MAX_ROWS_BYTES >> 20} MiB")
    return {"param_rows": table.getvalue()}, names, len(rows)


def _checked(names: Iterable[str]) -> list[str]:
    variables: dict[str, str] = {}
    for name in names:
        if not (isinstance(name, str) and re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII)):
            raise ValueError(f"a parameter's name has 1 to 64 of A-Za-z0-9._- and {name!r} has not")
        other = variables.setdefault(re.sub("[.-]", "_", name.upper()), name)
        if other != name:
            raise ValueError(f"the parameters {other} and {name} would be one variable; rename one")
    return list(variables.values())


def _values(name: str, values: Any) -> tuple[str | list[str], int]:
    if isinstance(values, range) and values and values.step > 0:
        return f"{values[0]}..{values[-1]}..{values.step}", len(values)
    is_one = isinstance(values, (str, bytes, os.PathLike)) or not isinstance(values, Iterable)
    texts = [text_of(it, f"a value of params[{name!r}]") for it in ([values] if is_one else values)]
    if not texts:
        raise ValueError(f"params[{name!r}] has no values")
    return texts, len(texts)
