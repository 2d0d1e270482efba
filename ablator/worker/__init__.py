"""Trains or evaluates tasks in a child process. Unlike the pool, it imports torch."""
