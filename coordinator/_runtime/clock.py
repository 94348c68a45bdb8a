"""The clock that deadlines are on. It is the same in every process of a host."""

import sys
import time
from functools import partial

# It must count suspended time, since the store's clock runs on while a laptop or VM sleeps.
if sys.platform == "linux":
    now = partial(time.clock_gettime, time.CLOCK_BOOTTIME)
else:
    now = partial(time.clock_gettime, time.CLOCK_MONOTONIC)  # It does on macOS.
