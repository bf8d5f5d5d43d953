"""From the parts of one step to their places.

tidying   takes out changes of shape, and the insides of boxes
folding   makes one gate of a product, a bias and an activation
naming    gives letters to what has no name
placing   gives each part a row and a column
routing   finds the wires' ways, and the size of each row and column
"""
