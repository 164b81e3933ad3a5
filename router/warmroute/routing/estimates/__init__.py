"""What the scheduler learns from traffic: conversations, memory, pauses and speeds."""
