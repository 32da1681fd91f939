"""Draws the README's chart from the README's own table: python docs/draw_speed.py"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent
INK, BAR = "#1f2933", "#2a6fdb"

readme = (DOCS.parent / "README.md").read_text()
names, ratios = zip(*re.findall(r"^\| ([^|]+) \| \**([\d.]+)x\** \|", readme, re.MULTILINE), strict=True)
figure = Figure(figsize=(8, 0.36 * len(names) + 0.5), layout="constrained")
axes = figure.subplots()
bars = axes.barh(names, [float(ratio) for ratio in ratios], 0.62, color=BAR)
axes.bar_label(bars, [f"{ratio}x" for ratio in ratios], padding=4, color=INK, fontweight="bold")
axes.axvline(1, color=INK, linewidth=0.8, linestyle=":")
axes.set_xticks([1], ["SB3"])
axes.set_title("Training speed, as a multiple of Stable-Baselines3's", loc="left", color=INK, fontsize=11)
axes.invert_yaxis()
axes.margins(x=0.08, y=0.03)
axes.tick_params(length=0, labelcolor=INK)
axes.spines[:].set_visible(False)
figure.savefig(DOCS / "speed.png", dpi=130)
