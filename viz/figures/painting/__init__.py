"""From placed parts to DOT.

scene    says what each part shows at each step
looks    gives a part its words, shape and colour
labels   writes names, formulas and numbers
tiling   paints the step once for each time
weights  writes the lines under a worked example
canvas   writes the DOT
"""
