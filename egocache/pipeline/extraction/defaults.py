from egocache.pipeline.extraction.graph import recipe_settings as recipe_settings
