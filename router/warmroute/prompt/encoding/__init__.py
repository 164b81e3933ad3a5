"""The parts of the prompt encoder."""
