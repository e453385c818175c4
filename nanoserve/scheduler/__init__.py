"""Decides what runs next. Owns the requests, the blocks and `ScheduleBatch`; has no tensors."""
