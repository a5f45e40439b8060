"""Attention scores that are biased by distance, in T5's buckets."""

from echoic.graph.weights import Weight


def relative_bias(table: Weight, reach: int, *, two_way: bool) -> Weight:
    """From a row for each bucket. If `two_way`, half of them are for later keys."""
    buckets = table.shape[0]
    count = buckets // 2 if two_way else buckets
    earlier = _buckets(count, reach)
    later = [bucket + buckets - count for bucket in earlier[1:]]
    return table.then("rows", (*earlier[::-1], *later)).then("transpose")


def _buckets(count: int, reach: int) -> list[int]:
    """Each distance's bucket: half are exact, and the rest widen geometrically up to `reach`."""
    exact, found = count // 2, []
    wide, step = count - exact, 0
    for distance in range(reach + 1):
        # In integers, so that no logarithm's rounding can move a boundary.
        while (
            step + 1 < wide
            and distance**wide * exact ** (step + 1) >= reach ** (step + 1) * exact**wide
        ):
            step += 1
        found.append(min(distance, exact) + step)
    return found
