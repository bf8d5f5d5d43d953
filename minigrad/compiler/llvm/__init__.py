"""From statements to machine code. Nothing outside this package knows LLVM.

ir, target            a small language for writing LLVM functions, and loading them
functions, maps       element-wise ops on vectors, and a loop of them
product, packing      the one matrix product, and the layout that it wants
halves, pairs         float16 without its instructions, and bfloat16 with them
step, row_loop        a scan's own code, and the loop that runs any such code
jobs, driver          each statement of a kernel as a job, and the one call that runs them all
thread_pool           shares a job among threads
"""
