"""From the recorded graph to panels of parts.

finding    finds the loops, and decides which of them share a panel
compiled   reads a compiled scan
dealing    deals the nodes of any other loop into steps
repeated   checks that those steps are alike, and reads them
reader     adds the ops before and after the loops
stepwise   tells which of those ops act on each step separately
"""
