"""Mirrors the running requests beside one device. Owns `ModelWorkerBatch` and the memory."""
