"""Recognizes quantized weights, and has one module per quantization scheme."""
