"""The steps from a job to the export that it describes. `export.py` lists them in order.

Each step maps lazy tensors to lazy tensors. Only a few small samples of weights are read here.
"""
