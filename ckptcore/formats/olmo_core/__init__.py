"""OLMo-core's names, settings and step folders. Its weights are a plain DCP."""
