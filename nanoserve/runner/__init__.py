"""Turns tensors into tokens. Owns the model and `ForwardBatch`; knows of no request."""
