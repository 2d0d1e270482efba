"""Triton kernels. Every module except `config` imports Triton, so callers import them only on demand."""
