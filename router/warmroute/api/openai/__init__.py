"""OpenAI's Chat, Completions, Responses and Embeddings APIs, and vLLM's additions to them."""
