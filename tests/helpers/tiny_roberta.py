"""A seeded RoBERTa that is quick to run, with the real one's tokenizer."""

import shutil

import torch
import transformers

from egocache.pipeline.backbones.weights import hub_file
from egocache.pipeline.builtin.roberta import ROBERTA


def write_tiny_roberta(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.RobertaConfig(
        vocab_size=50265, max_position_embeddings=514, type_vocab_size=1, initializer_range=0.2, **sizes
    )
    transformers.RobertaModel(config, add_pooling_layer=False).save_pretrained(folder)
    shutil.copyfile(hub_file(ROBERTA, "tokenizer.json"), folder / "tokenizer.json")
    return folder
