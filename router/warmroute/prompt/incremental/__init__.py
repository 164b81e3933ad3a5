"""What one turn of a conversation keeps, so that the next turn renders only what is new."""
