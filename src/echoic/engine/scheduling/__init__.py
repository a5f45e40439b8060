"""Which sequences compute how many positions in a step. It never sees a tensor."""
