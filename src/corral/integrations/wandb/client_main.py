"""The process that talks to Weights & Biases. It is run as a file, and imports nothing of Corral.

It reads one JSON message a line, `[kind, content]`. Each line that it writes is shown to the user.
"""

import json
import os
import queue
import sys
import threading
from typing import Any, TextIO


def _receive(messages: "queue.Queue[list[Any]]", source: TextIO) -> None:
    for line in source:
        if line.endswith("\n"):
            messages.put(json.loads(line))
    messages.put(["finish", 1])  # the trainer has died


def _serve(messages: "queue.Queue[list[Any]]", user: TextIO) -> None:
    import wandb

    _, start = messages.get()
    wandb.setup()  # reads settings files now, so that none is taken from the run folder
    run = wandb.init(**start["arguments"], settings=wandb.Settings(console="off", program=start["program"]))
    run.define_metric(start["axis"])
    run.define_metric("*", step_metric=start["axis"])
    if run.offline:
        print(f"Weights & Biases is offline. Upload with: wandb sync {run.settings.sync_dir}", file=user)
    elif not run.disabled:
        print(f"Weights & Biases: {run.url}", file=user)

    while True:
        kind, content = messages.get()
        if kind == "finish":
            run.finish(content)
            return
        if kind == "policy":
            artifact = wandb.Artifact(f"policy-{run.id}", "model", metadata=content["metadata"])
            for path in content["files"]:
                artifact.add_file(path)
            run.log_artifact(artifact)
        else:
            row = content["values"]
            for name, histogram in content.get("histograms", {}).items():
                row[name] = wandb.Histogram(np_histogram=histogram)
            if (video := content.get("video")) and os.path.exists(video):  # noqa: PTH110
                row["video"] = wandb.Video(video, format=video.rpartition(".")[2])
            # No `step=`: W&B drops a row whose step goes back, as after a resume it may.
            run.log(row)


def main() -> None:
    # Take both pipes for ourselves, so that nothing in W&B prints to one or prompts on the other.
    source, user = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1, errors="replace")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    messages: queue.Queue[list[Any]] = queue.Queue(maxsize=100)
    threading.Thread(target=_receive, args=(messages, source), daemon=True).start()
    try:
        _serve(messages, user)
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        print(f"!{reason[:300]}", file=user)
        sys.exit(1)


if __name__ == "__main__":
    main()
