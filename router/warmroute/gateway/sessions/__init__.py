"""Sessions: the ids and logprobs of all that an unmodified agent ran, kept for an RL trainer."""
