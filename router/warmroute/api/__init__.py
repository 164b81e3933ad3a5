"""The APIs that clients speak ("dialects"): parses their requests and writes their replies. No I/O.

Every dialect is parsed into one `Request`, whose messages have the shape of OpenAI chat. Workers stream chat
events, and the dialect's `Encoder` turns those into the client's format.
"""
