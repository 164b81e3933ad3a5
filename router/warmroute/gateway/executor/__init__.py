"""Where requests are parsed and rendered: on the event loop if that is quick, and else on threads."""
