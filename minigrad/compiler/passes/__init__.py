"""From a recorded step to loops over memory, one pass a file, in this order:

hoist     moves work on weights alone, and lookups, out of the loop; `all_steps` runs what it moved
rows      finds the batch axis, and leaves the step for a single row
slices    turns slices of one value into one split
products  merges the products that share an input, and packs their weights side by side
derive    applies the ops' rules to get the backward step, and chooses what to save for it
expand    writes softmax, mean and the like in simpler ops
lower     gives each value a place in memory
fuse      moves products out of the recurrence, and merges element-wise work into few loops
"""
