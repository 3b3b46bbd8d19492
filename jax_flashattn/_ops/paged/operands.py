"""The arrays of paged attention, one row each.

Every operand starts with the axes [..., h], those that `vmap` adds and the KV heads, so that XLA can split
the heads. A row lists the axes after those. The integer arrays are the same for every head.
"""

from ..._core import DType, Operand, Table

OPERANDS = Table(
    {
        "t": "token",
        "g": "query head",
        "d": "key",
        "v": "value",
        "p": "page",
        "s": "slot",
        "n": "sequence",
        "m": "entry",
    },
    arguments=[
        Operand("query", "tgd", DType.INPUT),
        Operand("key_pages", "psd", DType.INPUT, broadcasts=True),
        Operand("value_pages", "psv", DType.INPUT, broadcasts=True),
        Operand("page_table", "nm", DType.COUNT),
        Operand("lengths", "n", DType.COUNT, argument="key_value_seq_lengths"),
        Operand("query_starts", "n", DType.COUNT),
        Operand("scale", "", DType.ACCUMULATOR, becomes=("key_scale",)),
        Operand("window", "", DType.COUNT, argument="local_window_size"),
        Operand("sinks", "g", DType.ACCUMULATOR),
        Operand("key_scale", "", DType.ACCUMULATOR),
        Operand("value_scale", "", DType.ACCUMULATOR),
    ],
    internal=[Operand("out", "tgv", DType.INPUT), Operand("lse", "tg", DType.ACCUMULATOR)],
)

INDICES = tuple(row.name for row in OPERANDS.rows if row.dtype is DType.COUNT)
# These have two axes before the heads in the user's order, and the query and the results have one.
PAGES = ("key_pages", "value_pages")
