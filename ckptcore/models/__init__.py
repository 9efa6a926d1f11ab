"""What is known about models, as data, and the code that applies the data.

    the source's names  ->  published names  ->  the export's names

`data/families/` lists each tensor of a family with its shape. `data/catalogue.toml` says how
transformers' classes name their tensors in memory. A trainer's names are in its format's folder.
"""
