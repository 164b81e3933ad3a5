"""A KV-cache-aware router and gateway for fleets of vLLM workers."""
