"""Learners. They see batches, never an env."""
