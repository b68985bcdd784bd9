"""Keeps Python's cycle collector from going through a large graph again and again."""

import contextlib
import gc
from collections.abc import Iterator

_MANY_OBJECTS = 50_000


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many objects and little garbage; collecting would double its time."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
            # Freezing and unfreezing moves all objects to the oldest generation unscanned.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
