"""Translates tensor names and layouts between transformers and the trainers."""
