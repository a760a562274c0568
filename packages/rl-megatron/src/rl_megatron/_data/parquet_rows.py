"""Rows of a Parquet file, as Python values."""

from collections.abc import Iterator

from rl_megatron._data import files
from rl_megatron._data.columns import Row, check_distinct
from rl_megatron._errors import InputError


def parquet_rows(file: files.UserFile) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    done = 0
    try:
        table = pyarrow.parquet.ParquetFile(file.stream)
        try:
            check_distinct(table.schema_arrow.names)
        except InputError as error:
            raise InputError(f"{file.name}: {error}") from None
        for batch in table.iter_batches(batch_size=256, use_threads=False):
            sources = [f"{file.name}:row {done + index + 1}" for index in range(len(batch))]
            if batch.nbytes > files.MAX_ROW_SIZE:
                for index, source in enumerate(sources):
                    if batch.slice(index, 1).nbytes > files.MAX_ROW_SIZE:
                        raise files.row_too_large(source)
            yield from zip(sources, batch.to_pylist(), strict=True)
            done += len(batch)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{file.name}: cannot read it as Parquet: {error}") from None
