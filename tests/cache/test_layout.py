import math
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from echoic.graph.attention import Full, Window
from echoic.graph.storage import KV, PageLayout, SharedKV, apply_windows

RULES = st.sampled_from([Full(), Window(3), Window(9)])


@given(st.lists(RULES, min_size=1, max_size=40))
def test_layers_of_one_shape_have_the_pages_that_disk_keys_depend_on(rules):
    layout, counts = PageLayout([KV(rule, 2, 8) for rule in rules], 16), Counter(rules)
    together = math.gcd(*counts.values())
    assert layout.page_bytes == together * 16
    found = [(kind.rule, kind.layers_per_page, kind.pages) for kind in layout.kinds]
    assert found == [(rule, together, count // together) for rule, count in counts.items()]


@given(st.lists(st.builds(KV, RULES, st.integers(1, 4), st.sampled_from([6, 8, 20])), min_size=1))
def test_every_layer_has_room_in_its_kind(layers):
    layout = PageLayout(layers, 16)
    for kind in layout.kinds:
        assert kind.layers_per_page * kind.layer_bytes <= layout.page_bytes
        assert (
            (kind.pages - 1) * kind.layers_per_page
            < kind.layers
            <= kind.pages * kind.layers_per_page
        )


def test_small_layers_fill_the_page_of_a_large_one_and_shared_ones_take_none():
    layers = [*[KV(Window(9), 1, 256)] * 4, KV(Full(), 1, 512)] * 3 + [SharedKV(13), SharedKV(14)]
    layout = PageLayout(apply_windows(layers, [100], 0), 16)
    assert layout.pages_per_full_block * layout.page_bytes == 12 * 256 + 3 * 512
    assert [kind.rule for kind in layout.kinds] == [Window(9), Window(100)]
