"""`scan`: its plain loop, and the recording of a step that lets it be compiled."""
