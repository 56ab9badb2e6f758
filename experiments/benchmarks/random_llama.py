"""Saves a model of Llama-3.1-8B's shape with random weights, to benchmark without its licence."""

import argparse
from typing import Any

import torch
import transformers


def build() -> Any:
    shape = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}
    shape |= {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=128_256, max_position_embeddings=2**17, **shape)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def narrow() -> Any:
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 32}
    shape |= {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=512, max_position_embeddings=2**17, **shape)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    build().save_pretrained(options.folder)
    transformers.AutoTokenizer.from_pretrained(options.tokenizer).save_pretrained(options.folder)
