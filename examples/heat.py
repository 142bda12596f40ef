"""An inverse problem: find the diffusivity k of u_t = k u_xx from scattered temperatures."""

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxffn as ffn

spec = ffn.load_spec("heat")
points = np.random.default_rng(0).uniform(size=(128, 2))  # x and t
measured = np.sin(np.pi * points[:, 0]) * np.exp(-0.3 * np.pi**2 * points[:, 1])


def objective(params, points, measured, key):
    """Match the measurements, and obey the equation."""

    def u(x, t):
        return ffn.apply(spec, params, jnp.stack([x, t]))[0]

    def residual(x, t):
        return jax.grad(u, 1)(x, t) - params["extra"]["k"] * jax.grad(jax.grad(u))(x, t)

    misses = jax.vmap(u)(*points.T) - measured[:, 0]
    return misses**2 + 0.02 * jax.vmap(residual)(*points.T) ** 2


with jax.enable_x64():
    rough = ffn.fit(spec, points, measured, objective=objective, params={"extra": {"k": 1.0}})
    polish = ffn.override(spec, {"train.optimizer": "lbfgs", "train.steps": 1500})
    model = ffn.fit(polish, points, measured, objective=objective, start=rough)
    first, k = (float(one.params["extra"]["k"]) for one in (rough, model))

print(f"The true k is 0.3. Adam finds {first:.5f}, and L-BFGS then {k:.5f}.")

figure = Figure()
axes = figure.subplots(
    subplot_kw={"xlabel": "step", "ylabel": "loss", "title": "Adam, then L-BFGS"}
)
axes.semilogy(rough.history["loss"] + model.history["loss"])
figure.savefig("heat.png")
