"""A model's files, and what they say about its tokenizer and templates."""
