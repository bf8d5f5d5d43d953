"""From a program to statements, one pass a file.

Before any derivative is taken, so that the derivative gains too:

promote      gives each op's operands one dtype
checkpoint   cuts a checkpointed scan into stretches
hoist        moves what no step changes out of a scan
slices       turns slices of one value into one split
products     merges the products that share an input

After it:

expand       writes softmax, mean and the like in simpler ops
lower        gives each value a place in memory; `lower_step` in a scan, `lower_kernel` outside
fuse         merges element-wise work into few loops

`pipeline` puts them in a row.
"""
