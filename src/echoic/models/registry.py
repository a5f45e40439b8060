"""Which family reads which checkpoint."""

from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from echoic.errors import CheckpointError
from echoic.loading.raw_config import RawConfig
from echoic.models.bart import Bart
from echoic.models.bert import Bert, MPNet, Roberta
from echoic.models.deepseek import DeepSeekV3, Glm4MoeLite
from echoic.models.gemma import Gemma2, Gemma3
from echoic.models.gemma4 import Gemma4
from echoic.models.gpt_oss import GptOss
from echoic.models.granite import Granite
from echoic.models.granite4 import Granite4
from echoic.models.idefics3 import Idefics3
from echoic.models.layers.decoder import Decoder
from echoic.models.lfm2 import Lfm2, Lfm2Moe
from echoic.models.llama import Llama
from echoic.models.llama4 import Llama4
from echoic.models.ministral3 import Ministral3
from echoic.models.mistral import Mistral
from echoic.models.nemotron_h import NemotronH
from echoic.models.phi3 import Phi3
from echoic.models.qwen import Qwen2, Qwen3, Qwen3Moe
from echoic.models.qwen3_5 import Qwen3Next, Qwen35, Qwen35Moe
from echoic.models.qwen3_vl import Qwen3VL, Qwen3VLMoe
from echoic.models.qwen_vl import Qwen2VL, Qwen25VL
from echoic.models.smollm3 import SmolLM3
from echoic.models.t5 import T5
from echoic.models.whisper import Whisper

if TYPE_CHECKING:
    from echoic.loading.gguf.source import Forms

# The architecture, the `model_type` that implies it, the name in fingerprints, and the family.
_FAMILIES: list[tuple[str, str, str, type[Decoder]]] = [
    ("LlamaForCausalLM", "llama", "Llama", Llama),
    ("MistralForCausalLM", "mistral", "Mistral", Mistral),
    ("Qwen2ForCausalLM", "qwen2", "Qwen2", Qwen2),
    ("Qwen3ForCausalLM", "qwen3", "Qwen3", Qwen3),
    ("Qwen3MoeForCausalLM", "qwen3_moe", "Qwen3Moe", Qwen3Moe),
    ("Gemma2ForCausalLM", "gemma2", "Gemma2", Gemma2),
    ("Gemma3ForCausalLM", "gemma3_text", "Gemma3", Gemma3),
    ("Gemma3ForConditionalGeneration", "gemma3", "Gemma3", Gemma3),
    ("Llama4ForCausalLM", "llama4_text", "Llama4", Llama4),
    ("Llama4ForConditionalGeneration", "llama4", "Llama4", Llama4),
    ("SmolLM3ForCausalLM", "smollm3", "SmolLM3", SmolLM3),
    ("GraniteForCausalLM", "granite", "Granite", Granite),
    ("Phi3ForCausalLM", "phi3", "Phi3", Phi3),
    ("Qwen3NextForCausalLM", "qwen3_next", "Qwen3Next", Qwen3Next),
    ("Qwen3_5ForConditionalGeneration", "qwen3_5", "Qwen35", Qwen35),
    ("Qwen3_5ForCausalLM", "qwen3_5_text", "Qwen35", Qwen35),
    ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", "Qwen35Moe", Qwen35Moe),
    ("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", "Qwen35Moe", Qwen35Moe),
    ("Lfm2ForCausalLM", "lfm2", "Lfm2", Lfm2),
    ("Lfm2MoeForCausalLM", "lfm2_moe", "Lfm2Moe", Lfm2Moe),
    ("NemotronHForCausalLM", "nemotron_h", "NemotronH", NemotronH),
    ("GraniteMoeHybridForCausalLM", "granitemoehybrid", "Granite4", Granite4),
    ("Qwen3VLForConditionalGeneration", "qwen3_vl", "Qwen3VL", Qwen3VL),
    ("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", "Qwen3VLMoe", Qwen3VLMoe),
    ("Gemma4ForConditionalGeneration", "gemma4", "Gemma4", Gemma4),
    ("Gemma4ForCausalLM", "gemma4_text", "Gemma4", Gemma4),
    ("GptOssForCausalLM", "gpt_oss", "GptOss", GptOss),
    ("Mistral3ForConditionalGeneration", "mistral3", "Ministral3", Ministral3),
    ("Ministral3ForCausalLM", "ministral3", "Ministral3", Ministral3),
    ("DeepseekV3ForCausalLM", "deepseek_v3", "DeepSeekV3", DeepSeekV3),
    ("Glm4MoeLiteForCausalLM", "glm4_moe_lite", "DeepSeekV3", Glm4MoeLite),
    ("Idefics3ForConditionalGeneration", "idefics3", "Idefics3", Idefics3),
    ("Qwen2VLForConditionalGeneration", "qwen2_vl", "Qwen2VL", Qwen2VL),
    ("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", "Qwen25VL", Qwen25VL),
    ("WhisperForConditionalGeneration", "whisper", "Whisper", Whisper),
    ("T5ForConditionalGeneration", "t5", "T5", T5),
    ("BartForConditionalGeneration", "bart", "Bart", Bart),
]
_ENCODERS: list[tuple[str, str, type[Decoder]]] = [
    ("Bert", "bert", Bert),
    ("Roberta", "roberta", Roberta),
    ("XLMRoberta", "xlm-roberta", Roberta),
    ("MPNet", "mpnet", MPNet),
]
_FAMILIES += [
    (start + head, model_type, family.__name__, family)
    for start, model_type, family in _ENCODERS
    for head in ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")
]


def gguf_forms() -> "Forms":
    def declared(name: str) -> list[tuple[str, Any]]:
        return [(kind, own) for _, kind, _, family in _FAMILIES if (own := vars(family).get(name))]

    towers = declared("gguf_tower")
    return {
        name: (
            form.model_type or kind,
            form,
            [own for own in towers if own[1].architecture == form.architecture],
        )
        for kind, form in declared("gguf")
        for name in form.architecture.split()
    }


def find_family(raw: RawConfig) -> tuple[str, type[Decoder]]:
    for key in ("quantization", "compression_config"):
        if raw.get(key):
            raise raw.unsupported(key, "a quantization_config, or none")
    named = raw.get("architectures")
    for architecture, model_type, name, family in _FAMILIES:
        is_implied = not named or _is_base_of(named, architecture)
        if named == [architecture] or (is_implied and raw.get("model_type") == model_type):
            return name, family
    found = ", ".join(map(str, named)) if isinstance(named, list) and named else named
    by_name = {_stem(architecture): architecture for architecture, *_ in _FAMILIES[::-1]}
    (nearest,) = get_close_matches(_stem(str(found or raw.get("model_type"))[:99]), by_name, 1, 0)
    raise CheckpointError(
        f"the architecture {found or raw.get('model_type')} (model_type {raw.get('model_type')!r}) "
        f"is unsupported; the nearest one that runs is {by_name[nearest]}"
    )


def _is_base_of(named: object, architecture: str) -> bool:
    """A base model has no head, and so runs if that is tied to its table."""
    start = architecture.partition("For")[0]
    return named in ([f"{start}Model"], [f"{start}TextModel"])


def _stem(architecture: str) -> str:
    return architecture.partition("For")[0].lower().replace("_", "")
