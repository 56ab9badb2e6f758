import functools

import pytest
import transformers

import mechattr as ma

GPT2 = "openai-community/gpt2"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
READER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
T5 = "google/flan-t5-small"


@functools.cache
def pair(name):
    """The plain Hugging Face model and ours."""
    auto = "AutoModelForSequenceClassification" if name == SST2 else "AutoModelForCausalLM"
    try:
        weights = getattr(transformers, auto).from_pretrained(
            name, dtype="float32", attn_implementation="eager"
        )
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    return weights.eval(), ma.load(name, device="cpu")


def require(name):
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


def example(name):
    """The peers are given the plain logit."""
    model = pair(name)[1]
    if name == SST2:
        return model.example("very little positive can be said about it", readout="logit")
    return model.generate("The Eiffel Tower is in", max_tokens=2, readout="logit")
