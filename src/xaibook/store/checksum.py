"""The checksum of a table's values: the SHA-256 of `json.dumps(rows, sort_keys=True)`, with a dict a row.

Missing values are null. The text is made a column and a chunk at a time, and never held complete.
"""

import hashlib
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

CHUNK_ROWS = 2**15


def table_checksum(table: pd.DataFrame) -> str:
    columns = sorted({name: place for place, name in enumerate(table.columns)}.items())
    digest = hashlib.sha256(b"[")
    for start in range(0, len(table), CHUNK_ROWS):
        chunk = table.iloc[start : start + CHUNK_ROWS]
        fields = [pa.repeat(", {", len(chunk))]
        for number, (name, place) in enumerate(columns):
            fields += [", " if number else "", json.dumps({name: 0})[1:-2], _as_json(chunk.iloc[:, place])]
        rows = pc.binary_join_element_wise(*fields, "}", "")
        # The rows' texts lie end to end in one buffer. The table's first has no comma before it.
        text = rows.buffers()[2][: pc.sum(pc.binary_length(rows)).as_py()]
        digest.update(text if start else text[2:])
    digest.update(b"]")
    return digest.hexdigest()


def _as_json(column: pd.Series) -> pa.Array:
    """Encode each value as JSON. A number or a text that repeats is encoded once."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind == "f":
        # By their bits, since 0.0 and -0.0 are equal but are written differently.
        places, bits = pd.factorize(column.to_numpy(np.float64).view(np.int64))
        texts = json.dumps(bits.view(np.float64).tolist())[1:-1].replace("NaN", "null").split(", ")
        return pa.array(texts).take(places)
    if pd.api.types.infer_dtype(column) in ("string", "integer", "boolean"):
        try:
            values = pa.table({"values": column})["values"].combine_chunks()
        except (UnicodeError, OverflowError, pa.ArrowException):
            pass  # a file name that is not UTF-8, or an integer beyond 64 bits
        else:
            coded = values.dictionary_encode(null_encoding="encode")
            return pa.array([json.dumps(item) for item in coded.dictionary.to_pylist()]).take(coded.indices)
    plain = column.astype(object).where(column.notna(), None)
    return pa.array([json.dumps(value, sort_keys=True) for value in plain])
