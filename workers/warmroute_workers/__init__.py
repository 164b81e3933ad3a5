"""Workers for warmroute: real vLLM, and a simulation of it."""
