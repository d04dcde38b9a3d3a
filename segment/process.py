"""Settings for a process that only measures scans. The library leaves its caller's process alone.

Together they save a fifth of the time of `segment run`.
"""

import atexit
import ctypes
import gc
import os
import platform
import sys
from functools import cache
from importlib import import_module
from threading import Thread

lazy import numpy as np

from segment.threads import get_thread_count

SWITCH_INTERVAL_S = 2e-4  # a thread that returns from numpy waits this long for the interpreter
COLLECTION_THRESHOLD = 100_000  # new objects: imports create many, and no garbage
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # the parameters of mallopt(3)
MAX_HEAP_ARRAY_BYTES = 32 << 20  # the largest threshold that every glibc accepts
RETAINED_BYTES = 1 << 30
RESERVED_ARRAY_COUNT = 16  # of half the largest size: a 1 mm scan needs at least this


@cache
def configure_process() -> None:
    """Apply the settings. Call it before numpy and nibabel are imported."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads would spin
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    gc.set_threshold(COLLECTION_THRESHOLD)
    atexit.register(gc.freeze)  # the last collection would only free memory before the exit does
    if platform.libc_ver()[0] == "glibc":
        _retain_freed_memory()
    _import_nibabel()


def _retain_freed_memory() -> None:
    """Keep freed arrays in one heap for all threads, so that reuse causes no page faults."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_ARENA_MAX, 1)
    mallopt(M_MMAP_THRESHOLD, MAX_HEAP_ARRAY_BYTES)
    mallopt(M_TRIM_THRESHOLD, RETAINED_BYTES)
    # numpy requests huge pages for large arrays, and the request stays with the heap's addresses.
    reserved = [np.empty(MAX_HEAP_ARRAY_BYTES // 2, np.uint8) for _ in range(RESERVED_ARRAY_COUNT)]

    def fault_in_pages() -> None:
        while reserved:
            reserved.pop(0).fill(0)

    if get_thread_count() > 1:  # the imports that follow use one core
        Thread(target=fault_in_pages).start()


def _import_nibabel() -> None:
    """Import nibabel without pydicom and urllib, which only its DICOM extension and URLs need."""
    is_hidden = sys.modules.setdefault("pydicom", None) is None  # type: ignore[arg-type]
    sys.set_lazy_imports_filter(lambda importer, *_: importer == "nibabel.filebasedimages")
    sys.set_lazy_imports("all")
    try:
        import_module("nibabel")
    finally:
        sys.set_lazy_imports("normal")
        sys.set_lazy_imports_filter(None)
        if is_hidden:
            del sys.modules["pydicom"]
