"""Embeddings and scores: requests that end in a vector, and generate nothing."""
