"""`draw`: from a recorded graph to a figure.

A graph with loops goes through a row of passes, a file each:

    reading   finds the loops (compiled, repeated) and what acts on each step (stepwise)
    folding   makes one gate of a product, a bias and an activation
    naming    gives letters to what has no name
    placing   gives each part of one step a row and a column
    routing   finds the wires' ways, and the size of each row and column
    scene     says what each part shows at each step (looks, labels, flow)
    tiling    paints that step once for each time, on a canvas that writes DOT

Any other graph is left to Graphviz to lay out (general).
"""
