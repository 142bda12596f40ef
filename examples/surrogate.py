"""Fit a surrogate to a table of trials, then find the best settings by following its gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxffn as ffn

# Made-up trials of a process whose yield peaks at 182 °C and 3.5 bar, and is higher with nickel.
random = np.random.default_rng(0)
temperature, pressure = random.uniform(120, 240, 600), random.uniform(1, 6, 600)
catalyst = random.choice(["iron", "nickel"], 600)
peak = np.exp(-(((temperature - 182) / 45) ** 2) - ((pressure - 3.5) / 2) ** 2)
trials = {
    "temperature": temperature,
    "pressure": pressure,
    "catalyst": catalyst,
    "yield": np.where(catalyst == "nickel", 90, 70) * peak + random.normal(0, 0.5, 600),
}

spec = {
    "data": {"target": "yield"},
    "hidden": [{"units": 32, "activation": "tanh"}] * 2,
    "train": {"optimizer": {"learning_rate": 0.01}, "schedule": "cosine", "epochs": 200},
}
model = ffn.fit(spec, trials)

ranges = {"temperature": (120.0, 240.0), "pressure": (1.0, 6.0)}
nickel = ffn.arrays(model, {"temperature": 0, "pressure": 0, "catalyst": "nickel"})["catalyst"][0]


def settings(free):
    """Any real numbers, as settings within the range of the trials."""
    within = {
        name: low + (high - low) * jax.nn.sigmoid(free[name])
        for name, (low, high) in ranges.items()
    }
    return {**within, "catalyst": nickel}


@jax.jit
def optimise(model):
    adam = optax.adam(0.05)

    def step(_, carry):
        free, state = carry
        slopes = jax.grad(lambda free: -model(settings(free)))(free)
        updates, state = adam.update(slopes, state)
        return optax.apply_updates(free, updates), state

    start = dict.fromkeys(ranges, jnp.array(-1.0, float))
    return settings(jax.lax.fori_loop(0, 300, step, (start, adam.init(start)))[0])


best = optimise(model)
print(f"The peak is at {best['temperature']:.0f} °C and {best['pressure']:.1f} bar.")
print(f"The yield there is {model(best):.0f}%.")

temperatures = np.linspace(*ranges["temperature"], 100)
figure = Figure()
axes = figure.subplots()
axes.plot(temperatures, model(best | {"temperature": temperatures}))
axes.plot(best["temperature"], model(best), "o")
axes.set(xlabel="temperature, °C", ylabel="yield at the best pressure, %")
figure.savefig("surrogate.png")
