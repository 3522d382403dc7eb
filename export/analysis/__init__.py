"""What a traced graph shows about its inputs' axes: independent rows, and causality in time."""
