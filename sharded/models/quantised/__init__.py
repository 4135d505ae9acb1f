"""The formats in which quantised checkpoints are published. Each is a reader and a writer of packed weights."""
