"""Model families, and loading their checkpoints."""
