"""`scan`, `jit` and timelines: where tracing and the compiler meet the engine."""
