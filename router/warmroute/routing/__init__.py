"""Where and when a prompt runs. Pure: time is an argument."""
