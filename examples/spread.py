"""Two kinds of doubt: noise that varies with x, and members that disagree far from the data."""

import numpy as np
from matplotlib.figure import Figure

import jaxffn as ffn


def noise_at(x):
    return 0.1 + 0.1 * x**2


random = np.random.default_rng(0)
x = random.uniform(-2, 2, 3000)
y = np.sin(2 * x) + noise_at(x) * random.normal(size=3000)
model = ffn.fit("spread", x[:, None], y)

grid = np.linspace(-4, 4, 161)
low, high = ffn.predict_interval(model, grid[:, None], coverage=0.6827)  # one deviation
each = ffn.predict(model, grid[:, None], members=True)
noise, disagreement = (high - low) / 2, each.std(0)

inside = abs(grid) < 2
print(f"The noise is found to within {abs(noise / noise_at(grid) - 1)[inside].mean():.0%}.")
print(f"Members differ by {disagreement[inside].mean():.3f} amid the data", end=", ")
print(f"and by {disagreement[[0, -1]].mean():.3f} at ±4.")

figure = Figure()
axes = figure.subplots(subplot_kw={"xlabel": "x", "ylabel": "y", "ylim": (-4, 4)})
axes.plot(x, y, ".", color="lightgrey", markersize=2)
axes.fill_between(grid[inside], low[inside], high[inside], alpha=0.4, zorder=2)
axes.plot(grid, each.T, linewidth=1)
figure.savefig("spread.png")
