"""The table view of an analysis result."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
lazy import pandas as pd

from segment.errors import format_flags_html


class Tabular(msgspec.Struct, frozen=True, eq=False):
    """A result with rows. A notebook displays its flags, then its table."""

    def columns(self) -> Mapping[str, Any]:
        """Return the table that the command writes, by column."""
        raise NotImplementedError

    def to_frame(self) -> pd.DataFrame:
        """Return `columns` as a DataFrame."""
        return pd.DataFrame(self.columns())

    def _repr_html_(self) -> str:
        table = self.to_frame().to_html(index=False, max_rows=60, float_format="{:.3g}".format)
        return format_flags_html(getattr(self, "flags", ())) + table


def tabulate_rows(rows: Sequence[msgspec.Struct]) -> dict[str, list[Any]]:
    """Return one column for each field of `rows`, which are structs of one type."""
    return {name: [getattr(row, name) for row in rows] for name in rows[0].__struct_fields__}
