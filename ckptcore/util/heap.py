"""Gives freed memory back to the system."""

import ctypes


def return_free_memory() -> None:
    """glibc keeps the holes between small allocations, and they add up to hundreds of MB."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
