"""Works out how to split a model, without changing it."""
