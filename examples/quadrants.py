"""The sign of x1·x2: from weights set by hand, a network barely large enough, and one too large."""

import jaxffn as ffn
from jaxffn import plots

by_hand = ffn.build("quadrants-by-hand")
print(f"Four neurons set by hand score {ffn.evaluate(by_hand)['accuracy']:.0%}.")

spec = ffn.load_spec("quadrants-minimal")
starts = [ffn.fit(ffn.override(spec, {"train.restarts": 1, "train.seed": s})) for s in range(16)]
solved = sum(model.scores["test"]["accuracy"] >= 0.97 for model in starts)
print(f"With three neurons, {solved} of {len(starts)} single starts reach 97%.")

minimal = ffn.fit(spec)
print(f"The best of {spec.train.restarts} starts scores {minimal.scores['test']['accuracy']:.0%}.")

oversized = ffn.fit("quadrants-oversized")
print(f"24 neurons score {oversized.scores['test']['accuracy']:.0%}, and many of them add nothing:")
print(*ffn.findings(ffn.neurons(oversized)), sep="\n")

pruned = ffn.prune(oversized)
before, after = pruned.before["accuracy"], pruned.after["accuracy"]
print(f"Pruning removes {len(pruned.removed)}; accuracy goes from {before:.1%} to {after:.1%}.")

plots.neuron_maps(by_hand).savefig("quadrants-by-hand.png")
plots.neuron_maps(minimal).savefig("quadrants-minimal.png")
plots.neuron_maps(oversized).savefig("quadrants-oversized.png")
