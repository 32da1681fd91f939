"""Tells an author what is wrong with a simulator, and how to mend it."""
