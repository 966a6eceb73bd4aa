"""KL divergence against bits per weight, with a panel for each model."""

from matplotlib.figure import Figure

MARKS = {
    "round": ("o", "tab:gray"),
    "mse": ("s", "tab:blue"),
    "gptq": ("D", "tab:green"),
    "Qwix": ("x", "tab:red"),
    "Qwix gptq": ("+", "tab:red"),
}


def plot(scores, path):
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    panels = figure.subplots(1, len(scores), squeeze=False)[0]
    for axes, (model, cases) in zip(panels, scores.items(), strict=True):
        labels = []
        for method, (marker, color) in MARKS.items():
            points = {
                case.partition("|")[0]: (score["bits"], score["kl"])
                for case, score in cases.items()
                if case.partition("|")[2] == method and score["bits"] <= 5
            }
            if points:
                axes.scatter(
                    *zip(*points.values(), strict=True), 30, color, marker=marker, label=method
                )
            labels += points.items()
        for format, (bits, kl) in labels:
            above = [y > kl for _, (x, y) in labels if x == bits and 0 < abs(y / kl - 1) < 0.05]
            offset = 6, -3 + sum(-4 if is_above else 4 for is_above in above)
            axes.annotate(format, (bits, kl), offset, textcoords="offset points", fontsize=7)
        axes.set(title=model, xlabel="bits per weight", yscale="log", xlim=(4.15, 5.2))
        axes.grid(which="both", alpha=0.25)
    panels[0].set_ylabel("KL divergence from float32 (nats per token)")
    panels[0].legend()
    figure.savefig(path, dpi=90)
