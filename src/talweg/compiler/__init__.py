"""Pure passes that turn the graph of a rule into a `Schedule` of stages."""
