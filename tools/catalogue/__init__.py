"""Generates ckptcore/models/data/catalogue.toml from the installed transformers.

Each class is built on the meta device, and what `save_pretrained` would make of its tensors is
observed. The observations are generalised into our own rules, and those are tried on the class.
"""
