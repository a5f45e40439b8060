"""Tools, and a chat template that has a place for them."""

ASK = [{"role": "user", "content": "Weather?"}]
HERMES_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{% for m in messages %}"
    "{{ m.role }}: {{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>{% endfor %}assistant: "
)


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


TEXT = {"type": "string", "maxLength": 12}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
TREE = record(value=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/tree"}]})
CITY = record(city={"enum": ["Oslo", "Köln"]})
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
