from egocache.pipeline.builtin.roberta import CONFIG_KEY, FineTuning

__all__ = ["CONFIG_KEY", "FineTuning"]
