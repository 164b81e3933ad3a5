"""The Responses API, whose requests can refer to earlier responses."""
