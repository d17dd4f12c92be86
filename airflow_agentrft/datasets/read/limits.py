"""Bounds on what is read, far above real data, so that a broken file cannot exhaust a worker."""

MIB = 1 << 20

MAX_ROW_BYTES = 64 * MIB
MAX_DEPTH = 200
MAX_UNPACKED_BYTES = 50 * 1024 * MIB
MAX_GZIP_RATIO = 500
"""Applies once `GZIP_RATIO_FROM` bytes are unpacked. Text packs about 4 to 1, and deflate cannot pass 1,032 to 1."""
GZIP_RATIO_FROM = 64 * MIB
MAX_BAD_ROWS = 1000
MAX_BLANK_LINES = 2_000_000
"""Beyond one for each row. A spreadsheet saved with every empty row has half as many."""

ROW_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_BYTES // MIB} MiB. Put one row on each line"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it"
TOO_BLANK = f"it has more than the limit of {MAX_BLANK_LINES:,} blank lines. Remove them"
TOO_LARGE = f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES // MIB // 1024} GiB. Store it as plain JSONL"
TOO_PACKED = (
    f"it unpacks to more than the limit of {MAX_GZIP_RATIO} times its size. If that is right, store it as JSONL"
)
