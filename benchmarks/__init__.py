"""Speed and memory, as ratios beside a peer in one run. See docs/benchmarks.md."""

import os
import tempfile

# A benchmark neither fills the user's cache nor finds there what an earlier one has left.
_CACHE = tempfile.TemporaryDirectory(prefix="epviz-cache-")
os.environ["EPVIZ_CACHE_DIR"] = _CACHE.name
