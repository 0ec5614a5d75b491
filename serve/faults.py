"""What both ports do with a request's error, besides choosing its status."""

import logging
import traceback

logger = logging.getLogger(__name__)


def report(error: BaseException) -> str:
    """Logs only the type and the frames, since a message may quote a prompt.

    Returns what the client is told.
    """
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s:\n%s", type(error).__name__, frames)
    return "internal error; see the server's log"


def forget(error: BaseException | None) -> None:
    """Frees the request and reply that a handled error's frames hold.

    They form cycles with it, which a collection might not reach before many more have piled up.
    """
    while error is not None:
        error.__traceback__, error = None, error.__context__
