"""Which adapter a request is to run with."""

import os
from dataclasses import dataclass

from echoic.errors import ArgumentError
from echoic.settings.validation import check_choice, check_integer, check_type


@dataclass(frozen=True)
class LoRARequest:
    """A LoRA adapter in PEFT's format. Its name and number are only labels: its content counts."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    """A folder or a Hub id."""
    lora_ckpt_source: str = "hf"

    def __post_init__(self) -> None:
        check_type("lora_name", self.lora_name, str, "a string")
        check_integer("lora_int_id", self.lora_int_id, 0)
        check_choice("lora_ckpt_source", self.lora_ckpt_source, ["hf"])
        if not isinstance(self.lora_path, str | os.PathLike) or self.lora_path == "":
            raise ArgumentError(f"lora_path must be a folder or a Hub id, not {self.lora_path!r}")
