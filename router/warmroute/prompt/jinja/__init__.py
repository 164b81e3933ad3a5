"""Chat templates: the sandbox, the marks that tell their markup from content, and the fast engine."""
