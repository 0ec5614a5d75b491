"""The entry point. It imports nothing slow until Ctrl-C has been seen to."""

import gc
import signal


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # There is nothing to unwind yet.
    gc.set_threshold(20_000, 100)  # Imports and tracing make many objects, and almost no garbage.
    from serve.batch.pump import Terminated
    from serve.cli import app, interrupts, stdout
    from serve.exiting import exit_soon

    with interrupts.watched(), stdout.checked():
        try:
            app.run()
        except Terminated:
            exit_soon(128 + signal.SIGTERM)
            raise
