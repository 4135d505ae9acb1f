"""From a call of a torch op to the cached step that runs it on the shards."""
