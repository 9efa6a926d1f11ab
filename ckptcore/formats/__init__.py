"""Everything that is known of each checkpoint format, in one folder per format.

A folder has the modules that its format needs, and one line in `job/formats.py` registers it:

    source.py        `SOURCE`: recognizes the format's files and describes their tensors
    target.py        `TARGET`: lays out the files of an export
    torch_reader.py  `tensors`: reads the same files with torch's own loaders, for `--verify source`
    naming.toml      how the trainer names a model's tensors
"""
