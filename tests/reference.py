"""The network's mathematics in float64 NumPy, from the definitions and without jaxffn.

Specs are plain mappings here, with every layer written in full. Gradients are central differences.
"""

import copy
import itertools
import math

import numpy as np

erf = np.vectorize(math.erf)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def gelu(x, approximate=False):
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return x * (1 + (np.tanh(inner) if approximate else erf(x / math.sqrt(2)))) / 2


ACTIVATIONS = {
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "softmax": lambda x: np.exp(log_softmax(x)),
    "hard_sigmoid": lambda x, slope=0.2: np.clip(slope * x + 0.5, 0, 1),
    "step": lambda x: 1.0 * (x > 0),
    "leaky_relu": lambda x, slope=0.01: np.where(x > 0, x, slope * x),
    "elu": elu,
    "selu": lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772),
    "gelu": gelu,
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "exp": np.exp,
    "softplus": lambda x, beta=1.0: np.logaddexp(0, beta * x) / beta,
    "sin": lambda x, frequency=1.0: np.sin(frequency * x),
}


def _named(value):
    settings = {"name": value} if isinstance(value, str) else dict(value)
    return settings.pop("name"), settings


def activate(activation, x):
    name, settings = _named(activation)
    return ACTIVATIONS[name](x, **settings)


def embed(p, x, sizes=()):
    """The inputs, then piecewise-linear functions of the first few, all scaled.

    The last inputs are codes of `sizes` categories, and give way to their values at the end.
    """
    edges = np.linspace(-1, 1, p["weights"].shape[1] + 1)
    plain = x.shape[-1] - len(sizes)
    parts = [x[..., :plain]]
    for number, weights in enumerate(p["weights"]):
        ramps = [np.interp(x[..., number], ends, [-1, 1]) for ends in itertools.pairwise(edges)]
        parts.append(np.stack(ramps, -1) @ weights)
    tables = np.split(p["categories"], np.cumsum(np.add(sizes, 1))[:-1]) if sizes else []
    for column, (other, *known) in enumerate(tables, plain):
        parts.append([dict(enumerate(known)).get(code, other) for code in x[:, column]])
    return np.concatenate(parts, -1) * p["scale"]


def logits(spec, params, x):
    sizes = spec.get("embedding", {}).get("categories", ())
    x = embed(params["embedding"], x, sizes) if "embedding" in params else np.asarray(x, float)
    received = []
    for layer, p in zip([*spec.get("hidden", []), spec["output"]], params["layers"], strict=True):
        received.append(x)
        x = normalize(p, x) if layer.get("layer_norm") == "before" else x
        z = x @ p["weights"] + p.get("bias", 0)
        if p is params["layers"][-1]:
            break
        if layer.get("gated"):
            x = z * activate(layer["activation"], x @ p["gate_weights"] + p.get("gate_bias", 0))
        else:
            x = activate(
                layer["activation"], normalize(p, z) if layer.get("layer_norm") is True else z
            )
        if layer.get("residual"):
            x = x + received[len(received) - int(layer["residual"])]
    return z


def normalize(p, x):
    unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return unit * p["scale"] + p["offset"]


def apply(spec, params, x):
    return activate(spec["output"]["activation"], logits(spec, params, x))


def row_losses(spec, params, x, y):
    name, settings = _named(spec["loss"])
    z = logits(spec, params, x)
    if name == "cross_entropy":
        smoothing, units = settings.get("label_smoothing", 0), z.shape[-1]
        if spec["output"]["activation"] == "softmax":
            wanted = np.eye(units)[y] * (1 - smoothing) + smoothing / units
            return -(wanted * log_softmax(z)).sum(-1)
        wanted = np.reshape(y, z.shape) * (1 - smoothing) + smoothing / 2
        return (wanted * np.logaddexp(0, -z) + (1 - wanted) * np.logaddexp(0, z)).mean(-1)
    error = np.reshape(y, z.shape) - apply(spec, params, x)
    delta, quantile = settings.get("delta", 1), settings.get("quantile", 0.5)
    return {
        "squared": error**2,
        "absolute": abs(error),
        "huber": np.where(abs(error) < delta, error**2 / 2, delta * (abs(error) - delta / 2)),
        "quantile": error * (quantile - (error < 0)),
    }[name].mean(-1)


def loss(spec, params, x, y, weight=None):
    layers = zip([*spec.get("hidden", []), spec["output"]], params["layers"], strict=True)
    total = np.average(row_losses(spec, params, x, y), weights=weight)
    if "embedding" in spec:
        stage, p = spec["embedding"], params["embedding"]
        spared = len(stage.get("categories", ())) * stage.get("category_units", 0)
        total += stage["scale_l1"] * abs(p["scale"][: len(p["scale"]) - spared]).sum()
        total += stage.get("category_l2", 0) * np.sum(p.get("categories", 0) ** 2)
    return total + sum(
        layer.get("l1", 0) * abs(p[name]).sum() + layer.get("l2", 0) * (p[name] ** 2).sum()
        for layer, p in layers
        for name in p.keys() & {"weights", "gate_weights"}
    )


def _parts(params):
    return params["layers"] + [params[name] for name in params if name != "layers"]


def gradient(spec, params, x, y, weight=None, step=1e-6):
    moved, slopes = copy.deepcopy(params), copy.deepcopy(params)
    for layer, layer_slopes in zip(_parts(moved), _parts(slopes), strict=True):
        for name, array in layer.items():
            for at, value in np.ndenumerate(array.copy()):
                ends = []
                for array[at] in (value + step, value - step):
                    ends.append(loss(spec, moved, x, y, weight))
                array[at], layer_slopes[name][at] = value, (ends[0] - ends[1]) / (2 * step)
    return slopes


def random_params(spec, seed=0):
    """Params with nothing at zero or one, so that no term can go missing unnoticed."""
    random, fan_in, layers = np.random.default_rng(seed), spec["inputs"], []
    params = {"layers": layers}
    if stage := spec.get("embedding"):
        weights = random.normal(size=[stage[key] for key in ("numbers", "bins", "units")])
        fan_in += stage["numbers"] * stage["units"]
        sizes = stage.get("categories", ())
        fan_in += len(sizes) * (stage.get("category_units", 0) - 1)
        params["embedding"] = {"weights": weights, "scale": random.normal(size=fan_in)}
        if sizes:
            shape = sum(sizes) + len(sizes), stage["category_units"]
            params["embedding"]["categories"] = random.normal(size=shape)
    for layer in [*spec.get("hidden", []), spec["output"]]:
        units = layer["units"]
        names = ["bias"] * layer.get("bias", True) + ["scale", "offset"] * ("layer_norm" in layer)
        weights = random.normal(size=(fan_in, units)) / math.sqrt(fan_in)
        layers.append({"weights": weights} | {n: random.normal(size=units) for n in names})
        if layer.get("layer_norm") == "before":
            layers[-1] |= {name: random.normal(size=fan_in) for name in ("scale", "offset")}
        for name in sorted(layers[-1].keys() & {"weights", "bias"}) if layer.get("gated") else ():
            layers[-1][f"gate_{name}"] = random.normal(size=layers[-1][name].shape) / 2
        fan_in = units
    return params


def assert_close(actual, expected, tolerance=1e-5):
    """Two trees of params have the same arrays, to a tolerance; 0 asks for the same bits."""
    for got, wanted in zip(_parts(actual), _parts(expected), strict=True):
        assert set(got) == set(wanted)
        for name in wanted:
            assert np.shape(got[name]) == np.shape(wanted[name])
            np.testing.assert_allclose(got[name], wanted[name], tolerance, tolerance, err_msg=name)
