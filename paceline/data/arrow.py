"""Turns Arrow's rows, from Parquet or `datasets`, back into the values that were saved."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any


def arrow_records(batch: Any) -> Iterator[dict[str, Any]]:
    """Yields each row of a table or a record batch."""
    types = {field.name: field.type for field in batch.schema}
    for record in batch.to_pylist():
        yield {name: _restored(value, types[name]) for name, value in record.items()}


def _restored(value: Any, arrow_type: Any, keeps_nulls: bool = False) -> Any:
    """Returns a value with its JSON decoded, and without the keys that only other rows have."""
    import pyarrow

    if value is None:
        return None
    if getattr(arrow_type, "extension_name", "") == "arrow.json":
        # `datasets` stores a field of mixed types so. It leaves texts such as 007 without quotes.
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    elif isinstance(arrow_type, pyarrow.StructType):
        # A message's parts keep their padding until `Rows` has taken its digest.
        padded_key = "content" if "role" in value else None
        return {
            key: _restored(item, arrow_type[key].type, keeps_nulls or key == padded_key)
            for key, item in value.items()
            if keeps_nulls or item is not None
        }
    elif isinstance(arrow_type, pyarrow.MapType):
        return {str(key): _restored(item, arrow_type.item_type) for key, item in value}
    elif isinstance(value, list) and not isinstance(arrow_type, pyarrow.BaseExtensionType):
        return [_restored(item, arrow_type.value_type, keeps_nulls) for item in value]
    return value
