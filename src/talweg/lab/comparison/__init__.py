"""`talweg compare`: train one model with several optimizers, and report which is best."""
