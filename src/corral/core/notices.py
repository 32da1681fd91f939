"""Things that the user should hear about and that stop nothing."""

import logging

from corral.core.credentials import scrubbed

logger = logging.getLogger("corral")


def notice(message: str) -> None:
    """Say one line. Python prints it on standard error unless the host program routes logging elsewhere."""
    logger.warning(scrubbed(message))
