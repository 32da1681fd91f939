"""Compiles PyTorch code into programs for the kernels' interpreter, so that a loss is written only once.

`tracing` runs the code once and records each operator that PyTorch dispatches, `operators` lowers those to the nodes of
`graph`, `gradients` differentiates the nodes, and `assembly` turns them into instructions. Any operator without a
lowering raises `UnsupportedError`, and so does code that `escapes` finds working outside the operators, so nothing is
ever skipped. `guards` tells when a trace may be out of date.
"""
