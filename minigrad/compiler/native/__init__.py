"""Writes LLVM's intermediate language and loads it. Nothing outside this package knows LLVM."""
