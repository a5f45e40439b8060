"""What models, the engine and the back ends say to each other: ops, weights and batches."""
