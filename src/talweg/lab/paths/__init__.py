"""`talweg paths`: plot optimizer trajectories on a function of one or two variables."""
