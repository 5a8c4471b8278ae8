import hashlib
import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xaibook.store import checksum
from xaibook.store.checksum import table_checksum


def defined(table):
    """The checksum as the format defines it."""
    values = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    rows = [dict(zip(table.columns, row, strict=True)) for row in values]
    return hashlib.sha256(json.dumps(rows, sort_keys=True).encode()).hexdigest()


COLUMNS = {
    "floats": pd.Series([0.0, -0.0, np.nan, np.inf, -np.inf, 1e-7, 1e22]),
    "singles": pd.Series([0.1, np.nan, 3, 0.1, 1e-30, 0, 0], dtype="float32"),
    "nullable floats": pd.Series([0.1, None, 3, 0.0, -0.0, 0, 0], dtype="Float64"),
    "integers": pd.Series([0, -1, 2**62, 3, 3, 3, 7]),
    "nullable": pd.Series([1, None, 2**62, None, None, None, 0], dtype="Int64"),
    "huge": pd.Series([2**70, 1, 2, 3, 4, 5, 6], dtype=object),
    "flags": pd.Series([True, False] * 3 + [True]),
    'text "é"': pd.Series(["a, b", None, "NaN", 'é"\\\n', "", "a\0b", "a\0c"]),
    "objects": pd.Series(["a", None, np.nan, "\udce9", "日本", "a", pd.NA], dtype=object),
    "mixed": pd.Series([1, 1.0, True, "1", None, [1, 2], {"b": 1, "a": None}], dtype=object),
    "nothing": pd.Series([None] * 7),
    "category": pd.Series(["a", "b", None, "a", "a", "b", "b"], dtype="category"),
}


@pytest.mark.parametrize("chunk", [1, 3, 100])
@pytest.mark.parametrize("names", [list(COLUMNS), ["floats"], ["integers", "singles"], ["flags"] * 2, []])
def test_every_kind_of_column_has_the_defined_checksum(monkeypatch, names, chunk):
    monkeypatch.setattr(checksum, "CHUNK_ROWS", chunk)
    table = pd.DataFrame(COLUMNS)[names]
    for each in (table, table[:0], table[::-2], table.set_axis(range(8, 8 + len(names)), axis=1)):
        assert table_checksum(each) == defined(each)


@pytest.mark.slow
@given(st.lists(st.tuples(st.none() | st.text(), st.floats(), st.none() | st.integers(), st.booleans())))
def test_any_values_have_the_defined_checksum(rows):
    table = pd.DataFrame(rows, columns=["d", "c", "b", "a"])
    assert table_checksum(table) == defined(table)


def test_memory_does_not_grow_with_the_rows(monkeypatch):
    monkeypatch.setattr(checksum, "CHUNK_ROWS", 1000)

    def peak(count):
        table = pd.DataFrame({"value": np.arange(count) / 7})
        tracemalloc.start()
        try:
            table_checksum(table)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(30_000) < 2 * peak(3000)
