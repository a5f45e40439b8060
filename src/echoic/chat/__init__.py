"""Chat templates, tools, and the parts of a reply."""
