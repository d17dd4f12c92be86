"""Which model is in use: the gate's rules, the writes to the registry, and where a model came from."""
