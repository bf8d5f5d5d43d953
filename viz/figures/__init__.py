"""`draw`: from a recorded graph to a figure. Start at drawing.py.

A graph with loops goes through three stages, which share what is in parts.py:

    reading    finds the loops, and describes one step of them as parts
    layout     makes gates of the parts, and gives each a name and a place
    painting   draws that step once for each time, as DOT in which everything has its position

Any other graph is left to Graphviz to lay out (general.py). Both kinds take their gradients from
flow.py, and end as a figure.py `Figure`.
"""
