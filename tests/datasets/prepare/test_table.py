import random

import numpy as np

from airflow_agentrft.datasets.prepare.table import Table


def test_entries_with_one_key_stay_in_order_when_some_are_on_disk(tmp_path):
    chance = random.Random(0)
    keys = chance.choices([chance.getrandbits(64) - 2**63 for _ in range(30_000)], k=50_000)
    table, rows_of = Table(tmp_path / "keys", 2), {}
    for first in range(0, len(keys), 1000):
        table.add(np.column_stack([keys[first : first + 1000], range(first, first + 1000)]))
    for row, key in enumerate(keys):
        rows_of.setdefault(key, []).append((row,))

    assert any(tmp_path.iterdir())
    assert sorted(table.shared()) == [rows for rows in rows_of.values() if len(rows) > 1]
