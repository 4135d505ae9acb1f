"""What a parallel model needs to be compiled: the ops of its layers, and the pass that restores its collectives."""
