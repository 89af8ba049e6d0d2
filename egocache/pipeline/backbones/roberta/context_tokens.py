from egocache.pipeline.backbones.roberta.dialogue import Context, ContextTokenizer

__all__ = ["Context", "ContextTokenizer"]
