"""Airflow, botocore and moto keep millions of objects alive, which the garbage collector would walk again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def rare_collections() -> Iterator[None]:
    before = gc.get_threshold()
    gc.set_threshold(200_000, 20, 100)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def kept_for_good() -> Iterator[None]:
    """For imports and other start-up work. No later collection looks at the objects that exist when it ends."""
    with rare_collections():
        yield
        gc.freeze()
