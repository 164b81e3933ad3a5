"""What router replicas share through Redis."""
