"""Compiles PyTorch code into programs for the kernels' interpreter, so that a loss is written only once.

`tracing` runs the code once and records each operator that PyTorch dispatches, `operators` lowers those to the nodes of
`graph`, `gradients` differentiates the nodes, `assembly` turns them into instructions, and `update` arranges these as
the stages of a gradient step. Any operator without a lowering raises `UnsupportedError`, so nothing is ever skipped.
"""
