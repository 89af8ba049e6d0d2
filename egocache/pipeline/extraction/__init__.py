"""From a request to committed entries: the stage graph, the plan, the passes over the media and the workers."""
