"""Megatron-Core's checkpoints, and the settings of the trainers that are built on it."""

NAMING = "megatron"
