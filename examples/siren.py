"""A SIREN learns a small image, whose fine rings a ReLU network of the same size blurs."""

import numpy as np
from matplotlib.figure import Figure

import jaxffn as ffn

across, up = np.meshgrid(*[np.linspace(-1, 1, 32)] * 2)
image = np.sin(12 * (across**2 + up**2)) / 2 + (across > up) / 2
places, brightness = np.column_stack([across.ravel(), up.ravel()]), image.ravel()

spec = ffn.load_spec("siren")
plain = {"hidden": [64, 64, 64], "output.init": "glorot_uniform"}
models = {"SIREN": ffn.fit(spec, places, brightness)}
models["ReLU"] = ffn.fit(ffn.override(spec, plain), places, brightness)

figure = Figure((9, 3), layout="constrained")
panels = {"the image": image} | {name: ffn.predict(one, places) for name, one in models.items()}
for axes, (name, picture) in zip(figure.subplots(1, 3), panels.items(), strict=True):
    axes.imshow(picture.reshape(32, 32), "gray", vmin=-0.5, vmax=1)
    axes.set(title=name, xticks=[], yticks=[])
figure.savefig("siren.png")

for name, model in models.items():
    print(f"{name} misses by {ffn.evaluate(model, places, brightness)['rmse']:.4f}.")
