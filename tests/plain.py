"""Tables as the readers give them, in plain Python values."""

from datetime import datetime, timedelta

from jaxffn.spec.data import FileFormat
from jaxffn.tables.request import Request, Share
from jaxffn.tables.sources import Source, Streaming, open_table, read_table


def request_for(format=None, names=(), kinds=None, only=False, ignore=(), **more):
    return Request(
        format or FileFormat(), tuple(names), (), only, tuple(ignore), kinds or {}, **more
    )


def table_of(source, format=None, **options):
    return read_table(Source(source), request_for(format, **options))


def chunks_of(source, format=None, share=(0, 1), from_each_host=lambda own: [own], **options):
    streaming = Streaming(True, [Share(*share)], from_each_host, float("inf"))
    with open_table(Source(source), request_for(format, **options), streaming) as chunks:
        return list(chunks)


def cells_of(table):
    """A list for each column, with None for a missing value."""

    def cells(column):
        values = column.values.tolist()
        if column.is_coded:
            values = [[*column.labels, None][code] for code in values]
        if column.kind == "date":
            values = [
                datetime(1970, 1, 1) + timedelta(days) if days == days else 0 for days in values
            ]
        return [None if gap else value for value, gap in zip(values, column.missing, strict=True)]

    return {name: cells(column) for name, column in table.columns.items()}


def rows_of(table):
    cells = cells_of(table)
    return [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]
