"""Times FedJAX's aggregators for codec_speed.py, which runs this with FedJAX's own interpreter.

Each line of input names an aggregator. Each line of output has the seconds of one call of it.
"""

import json
import sys
import time

import jax
import numpy as np
from fedjax.aggregators import compression

jax.tree_map = jax.tree.map  # FedJAX 0.0.17 calls this alias, which JAX 0.6.0 removed.

KEY = jax.random.PRNGKey(0)
AGGREGATORS = {
    "uniform": compression.uniform_stochastic_quantizer(4, KEY),
    "rotated": compression.rotated_uniform_stochastic_quantizer(4, KEY),
    "drive": compression.structured_drive_quantizer(KEY),
    "terngrad": compression.terngrad_quantizer(KEY),
}


def main() -> None:
    shapes, count = json.loads(sys.argv[1])
    rng = np.random.default_rng(0)
    clients = [
        (b"%d" % i, jax.device_put([rng.standard_normal(s, np.float32) for s in shapes]), 1.0)
        for i in range(count)
    ]
    for line in sys.stdin:
        aggregator = AGGREGATORS[line.strip()]
        state, start = aggregator.init(), time.perf_counter()
        jax.block_until_ready(aggregator.apply(clients, state))
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
