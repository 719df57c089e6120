"""The backends. Each is an op table and a loop, and knows no algorithm."""
