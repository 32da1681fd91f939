"""What the parent tells a worker, through their channel and through the words that they share."""

STEP, STEP_WITH_INFO = b"", b"i"  # any other message is a pickled call
MAY_SPIN = 1  # the word after a worker's cursor, in which the parent says whether it may spin while it waits
CURSOR_BYTES = 16
