"""Verbena's Python package. verbena.torch is a backend for torch.distributed."""
