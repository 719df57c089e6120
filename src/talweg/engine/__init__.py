"""What both front ends share: reading groups, keeping state, planning a step, and running it."""
