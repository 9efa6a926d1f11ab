"""Megatron's arguments: what they say of a model, and how they change its weights' layout."""

NAMING = "megatron"
