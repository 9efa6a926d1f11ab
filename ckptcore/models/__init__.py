"""What is known about models, as data, and the code that applies it. The engine knows none of it.

    the source's names  ->  published names  ->  the target's names

`families/` lists each tensor of a family with its shape, `namings/` how trainers store them, and
`catalogue.toml` how transformers' classes name theirs in memory.
"""
