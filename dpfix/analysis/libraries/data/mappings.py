"""Mappings that are no dicts: `UserDict`, and what Hugging Face's tokenizers return."""

import ast
from dataclasses import dataclass

from dpfix.analysis.domain.events import Arguments, Event
from dpfix.analysis.domain.values import UNKNOWN, External, Value
from dpfix.analysis.interpreter.behaviours import METHOD
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.libraries.registry import models, within
from dpfix.analysis.libraries.tensors.attributes import note_text

TOKENIZER = External("transformers.PreTrainedTokenizer")
"""Stands for any tokenizer, processor or padding collator."""
_ENCODERS = ("Tokenizer", "TokenizerFast", "Processor", "FeatureExtractor")


@dataclass(slots=True, eq=False)
class UserMapping(Value):
    class_name: str


def loads_a_tokenizer(dotted: str) -> bool:
    owner, _, method = dotted.rpartition(".")
    is_loaded = method == "from_pretrained" and owner.endswith(_ENCODERS)
    return dotted.startswith("transformers.") and (is_loaded or method == "DataCollatorWithPadding")


@models(TOKENIZER.name, *within(TOKENIZER.name, "encode_plus batch_encode_plus pad"))
def _encode(frame: Frame, call: Event) -> Value | None:
    if not frame.run.in_replica:
        return UserMapping("BatchEncoding")
    if call.function != "pad":
        note_text(call.arguments.first)
    return None


@models("collections.UserDict", *within("transformers", "BatchEncoding BatchFeature"))
def _construct(frame: Frame, call: Event) -> Value | None:
    return None if frame.run.in_replica else UserMapping(call.function)


@METHOD.of(UserMapping)
def _method(frame: Frame, node: ast.Attribute, mapping: UserMapping, arguments: Arguments) -> Value:
    return mapping if node.attr in ("to", "copy") else UNKNOWN
