"""Any OpenAI-compatible endpoint. It takes text, and tells little of its cache.

No setting says which provider an endpoint is. `request.py` writes what most of them take, `remedies.py` reads
from a refusal what this one wants instead, and `reply.py` and `errors.py` take every known form of an answer.
"""
