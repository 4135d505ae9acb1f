"""Lets PEFT's adapters and torchao's int8 weights work on a split model."""
