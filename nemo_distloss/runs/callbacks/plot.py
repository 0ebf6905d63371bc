"""Draws a finished run."""

import io
from pathlib import Path

from matplotlib.figure import Figure

from nemo_distloss._files import write_whole


def plot_run(steps: list[dict[str, float]], validations: list[dict[str, float]], path: Path) -> None:
    """The loss curve and, for a model with experts, their load."""
    experts = [name for name in steps[0] if name.startswith("moe/load_")]
    figure = Figure(figsize=(10 if experts else 6, 3.6), layout="constrained")
    panels = figure.subplots(1, 1 + bool(experts), squeeze=False)[0]
    x = [row["step"] for row in steps]
    panels[0].plot(x, [row["loss"] for row in steps], linewidth=1.2, label="training")
    if validations:
        panels[0].plot(
            [row["step"] for row in validations], [row["val_loss"] for row in validations], "o", label="held out"
        )
    panels[0].set(title="Loss")
    panels[0].legend(frameon=False)
    if experts:
        for number, name in enumerate(experts):
            panels[1].plot(x, [row[name] for row in steps], linewidth=1, label=f"expert {number}")
        panels[1].axhline(1 / len(experts), color="black", linestyle=":", linewidth=1)
        panels[1].set(title="Share of choices, averaged over layers", ylim=(0, None))
        if len(experts) <= 8:
            panels[1].legend(frameon=False, ncols=4, fontsize="small", loc="lower center")
    for panel in panels:
        panel.set(xlabel="step")
        panel.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    write_whole(path, image.getvalue())
