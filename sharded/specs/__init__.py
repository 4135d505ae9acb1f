"""What users write to say where shards go, and its translation to layouts."""
