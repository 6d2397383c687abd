"""Sources in, store out: planning the work, running it anywhere, and checking the result."""
