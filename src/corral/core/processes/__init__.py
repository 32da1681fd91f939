"""The only code that starts, watches and ends processes. What differs between systems is in `posix` and `windows`.

- `children`: `start_process` gives a `ChildProcess`, which ends with all its descendants, even if we are killed.
- `descendants`: finds and kills what a process has started. It is also the program that a group's guard runs.
- `forks`: starts many children at once, on Linux as forks of one clean interpreter.
- `channel`, `shared_memory`: how a parent and a child talk.
- `affinity`: which cores a process runs on.
- `system`: the parts of `posix` or of `windows`, under one set of names.
"""
