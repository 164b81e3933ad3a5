"""A KV-cache-aware router and gateway for fleets of vLLM workers."""

import sys

from warmroute._aliases import AliasFinder

sys.meta_path.insert(0, AliasFinder())
