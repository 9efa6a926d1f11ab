"""Moves an optimizer's state with its model, to other names or to another trainer."""
