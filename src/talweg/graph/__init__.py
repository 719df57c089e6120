"""What a rule means: its signature, and its body as a graph of typed, shaped nodes."""
