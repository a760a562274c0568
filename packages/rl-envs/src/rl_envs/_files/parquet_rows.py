"""Rows of an Arrow table or a Parquet file, as Python values."""

from collections.abc import Iterator
from typing import Any

from rl_envs._errors import InputError
from rl_envs._files import reading
from rl_envs._files.columns import check_distinct
from rl_envs._files.rows import Row, Rows

_BATCH = 256


class ArrowRows(Rows):
    """The rows of an Arrow table.

    With `as_typed`, a float32 is the shortest decimal that gives it: 0.1, not 0.10000000149.
    """

    def __init__(self, name: str, table: Any, *, as_typed: bool) -> None:
        self.name = name
        self._table = table
        # Arrow calls float64 "double", so this finds only the shorter kinds.
        self._short_floats = [f for f in table.schema if as_typed and "float" in str(f.type)]

    def _row(self, index: int, values: dict[str, Any]) -> Row:
        for column in self._short_floats:
            values[column.name] = _as_typed(values[column.name], column.type)
        return _source(self.name, index), values

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Row:
        return self._row(index, self._table.slice(index, 1).to_pylist()[0])

    def __iter__(self) -> Iterator[Row]:
        values = (row for batch in self._table.to_batches() for row in batch.to_pylist())
        return (self._row(index, row) for index, row in enumerate(values))

    def sizes(self) -> list[int]:
        batches = self._table.to_batches()
        return [size for batch in batches for size in _sizes(batch.to_struct_array()).tolist()]

    def in_arrow(self, start: int, stop: int) -> Any:
        return self._table.slice(start, stop - start)


class ParquetRows(ArrowRows):
    """The rows of a Parquet file, kept as Arrow's columns."""

    def __init__(self, file: reading.UserFile, *, as_typed: bool = False) -> None:
        import pyarrow
        import pyarrow.parquet

        count = size = 0
        batches = []
        try:
            stored = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(file.data))
            try:
                check_distinct(stored.schema_arrow.names)
            except InputError as error:
                raise InputError(f"{file.name}: {error}") from None
            for batch in stored.iter_batches(batch_size=_BATCH, use_threads=False):
                if (size := size + batch.nbytes) > reading.MAX_FILE_SIZE:
                    raise reading.file_too_large(file.name)
                if batch.nbytes > reading.MAX_ROW_SIZE:
                    for index in range(len(batch)):
                        if batch.slice(index, 1).nbytes > reading.MAX_ROW_SIZE:
                            raise reading.row_too_large(_source(file.name, count + index))
                batch.validate(full=True)
                batches.append(batch)
                count += len(batch)
            table = pyarrow.Table.from_batches(batches, stored.schema_arrow)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(f"{file.name}: cannot read it as Parquet: {error}") from None
        super().__init__(file.name, table, as_typed=as_typed)


def _source(name: str, index: int) -> str:
    return f"{name}:row {index + 1}"


def _as_typed(value: Any, kind: Any) -> Any:
    from pyarrow import types

    if value is None:
        return None
    if types.is_floating(kind):
        return float(str(kind.to_pandas_dtype()(value)))  # NumPy prints the shortest decimal.
    if types.is_struct(kind):
        return {field.name: _as_typed(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and not types.is_map(kind):
        return [_as_typed(item, kind.value_type) for item in value]
    return value


def _sizes(values: Any) -> Any:
    """The bytes of text in each value of an Arrow array."""
    import numpy
    from pyarrow import compute, types

    kind = values.type
    none = numpy.zeros(len(values), numpy.int64)
    if types.is_string(kind) or types.is_large_string(kind):
        return compute.binary_length(values).fill_null(0).to_numpy()
    if types.is_struct(kind):
        return sum(map(_sizes, values.flatten()), none)
    if types.is_list(kind) or types.is_large_list(kind):
        before = numpy.concatenate([[0], _sizes(values.values).cumsum()])
        return numpy.diff(before[values.offsets.to_numpy()])
    return none
