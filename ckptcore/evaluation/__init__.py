"""Runs a model in constant memory, whatever its size.

transformers' own class runs in a child process, whose modules are in `child/`. Its matrices are
stand-ins, which ask this process for one block of a node at a time. The modules beside `child/`
import neither torch nor transformers.
"""
