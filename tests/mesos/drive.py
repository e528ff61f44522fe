"""Runs a driver, as `python DRIVER ARGUMENTS...` does, but forgives its own clean-up.

pymesos calls an executor's `shutdown` twice. The second call may write to the driver's temporary
directory while the driver, which has passed by then, removes it.
"""

import runpy
import sys
import tempfile
from functools import partial

tempfile.TemporaryDirectory = partial(tempfile.TemporaryDirectory, ignore_cleanup_errors=True)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
