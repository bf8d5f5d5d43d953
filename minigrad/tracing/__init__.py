"""A function is traced once into a `Program`, and everything else reads or rewrites that.

program       the traced form
tracer        calls a function on tracers; `custom` looks inside a user's own op
rewriting     makes one program from another
axes          where each axis goes
derivatives   a program's derivative, as a program
scans         a loop as one instruction, and its derivative; `plain_loop` is what it means
requests      writes out the gradients and draws that a traced function asked for
rerolling     rolls the steps of a Python loop back into a scan; `runs` finds them
rows          a scan whose step is for one row of the batch
"""
