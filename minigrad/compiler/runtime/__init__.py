"""Calls compiled code: the `kernel`, its `memory`, and how many `threads` it takes."""
