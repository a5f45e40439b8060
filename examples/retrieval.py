"""Finds the paragraph that answers a question: by embeddings, and then by reranking the best."""

from pathlib import Path

import numpy as np

from echoic import LLM

PARAGRAPHS = Path(__file__).with_name("tides.txt").read_text().split("\n\n")
QUESTION = "Why are the days getting longer?"

with LLM("sentence-transformers/all-MiniLM-L6-v2") as embedder:
    index = embedder.embed(PARAGRAPHS)
    query = embedder.embed(QUESTION)[0]
    # A text's vector depends on that text alone, so an index can be rebuilt in any order.
    embedder.reset_prefix_cache()
    assert np.array_equal(embedder.embed(PARAGRAPHS[::-1])[::-1], index)

candidates = [PARAGRAPHS[number] for number in np.argsort(-index @ query)[:3]]
with LLM("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
    scores = reranker.rerank(QUESTION, candidates)

print(f"> {QUESTION}\n{candidates[scores.argmax()]}")
