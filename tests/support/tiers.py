"""A router's copy of the prefix tree, and a tier that loses things."""

from echoic.cache.events import block_hash


class Mirror:
    """It knows nothing but the events."""

    def __init__(self):
        self.blocks, self.next_id = {}, 0

    def apply(self, events):
        for event in events:
            assert event["event_id"] == self.next_id
            self.next_id += 1
            data, kind = event["data"], event["attention_kind"]
            for block in data.get("blocks", ()):
                assert (kind, block["block_hash"]) not in self.blocks
                tokens = tuple(token["token_id"] for token in block["tokens"])
                self.blocks[kind, block["block_hash"]] = [
                    data["parent_hash"],
                    tokens,
                    block["priority"],
                ]
            for removed in data.get("block_hashes", ()):
                del self.blocks[kind, removed]
            if data["type"] == "updated":
                self.blocks[kind, data["block_hash"]][2] = data["priority"]["new_value"]


def mirror_of(tree):
    blocks = {}
    for node in tree:
        parent = (
            block_hash(node.parent) if node.parent not in (None, tree.roots.get(None)) else None
        )
        for entry in filter(None, node.entries):
            kind = entry.kind if node.parent else None
            blocks[kind, block_hash(node)] = [parent, node.tokens, entry.priority]
    return blocks


class ForgetfulTier(dict):
    """It claims to have some entries that it then cannot read."""

    def __bool__(self):
        return True

    def holding(self, keys):
        return [key for key in keys if key in self]

    touch = holding

    def write(self, items):
        self.update(items)

    def read(self, key, into):
        for place, buffer in enumerate(into):
            buffer[:] = (
                self[key][place * len(buffer) : (place + 1) * len(buffer)]
                if key in self
                else buffer
            )
        return key in self and key[0] > 20

    def close(self):
        pass
