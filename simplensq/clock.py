"""The clock for every deadline and timer."""

import time
from collections.abc import Callable
from functools import partial

# freezegun replaces each module's reference to ``time.monotonic`` with a clock that stands still
# on some threads and runs on others. It does not look inside a partial.
monotonic: Callable[[], float] = partial(time.monotonic)
