"""The only code that starts, watches and ends processes, and so the only part that a port to Windows must change.

- `children`: `start_process` gives a `ChildProcess`, which ends with all its descendants, even if we are killed.
- `groups`: the process group that holds such a child, and the guard that outlives us to end it.
- `descendants`: finds and kills what a process has started. It is also the program that a guard runs.
- `forks`: starts many children as forks of one clean interpreter.
- `in_child`: what a child does to leave signals to its parent, and to leave no process behind.
- `affinity`: which cores a process runs on.
"""
