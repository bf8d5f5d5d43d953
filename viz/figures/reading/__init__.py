"""From the recorded graph to panels of parts.

panels     decides which loops share a panel
reader     reads one step of each, and the ops before and after them
stepwise   tells which of those ops act on each step separately
"""
