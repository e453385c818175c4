"""Reads what a model or an adapter comes as, and fits the options to it and to the machine."""
