"""The dialects that clients speak: body to request, reply to wire. No I/O."""
