"""The compiled core: the kernels, and the loop over a slab's pieces. All release the GIL."""
