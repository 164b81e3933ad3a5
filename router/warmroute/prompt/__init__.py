"""From model files and a request to exact token ids. No I/O after loading."""
