"""Nemotron Nano 2: a JSON list of calls between `<TOOLCALL>` tags."""

from echoic.chat.formats.json_calls import JsonCalls


class Nemotron2(JsonCalls):
    name = "nemotron2"
    signs = ("<TOOLCALL>",)
    marks = ("<TOOLCALL>", "</TOOLCALL>")
    opening, separator, closing = "<TOOLCALL>[", ", ", "]</TOOLCALL>"
