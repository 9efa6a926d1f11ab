"""Keeps the exception of a signal handler from being lost."""

import signal
import sys
import threading

_PAUSE_SECONDS = 0.01


def raise_again_if_dropped(kind: type[BaseException]) -> None:
    """A handler may run inside a finalizer, where Python drops exceptions. Raise these later."""
    earlier_hook = sys.unraisablehook

    def hook(dropped: "sys.UnraisableHookArgs") -> None:
        error = dropped.exc_value
        if not isinstance(error, kind) or threading.current_thread() is not threading.main_thread():
            earlier_hook(dropped)
            return

        def raise_again(number: int, frame: object) -> None:
            raise error

        signal.signal(signal.SIGALRM, raise_again)
        signal.setitimer(signal.ITIMER_REAL, _PAUSE_SECONDS)

    sys.unraisablehook = hook
