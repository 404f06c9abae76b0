"""Trains with differential privacy for whole clients, on a compressed uplink."""

import numpy as np

import compression
import fed_data
import fed_runtime
import simple_fedavg
from fed_core.imports import keras, tff

ROUNDS, COHORT = 40, 80

data = fed_data.load_dataset("digits", partition="iid", num_clients=400)
clients = {name: fed_runtime.batched(rows, 10) for name, rows in data.clients.items()}
sampler = simple_fedavg.CohortSampler(dict.fromkeys(clients, 1), COHORT, "poisson")
account = simple_fedavg.PrivacyAccount.of_clients(
    COHORT / len(clients), ROUNDS, epsilon=4, delta=1e-3
)


def model_fn():
    layers = keras.layers
    return keras.Sequential([keras.Input((8, 8, 1)), layers.Flatten(), layers.Dense(10)])


def cohort(round_number):
    """The account assumes that nobody can tell who took part, so the coins have no seed."""
    return sampler.draw(clients.get, seed=None)


process = simple_fedavg.build_fed_avg(
    model_fn,
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    data.input_spec,
    client_optimizer=tff.learning.optimizers.build_sgdm(1.0),
    aggregator=simple_fedavg.PrivateMeanFactory(
        clip_norm=2.0,
        noise_multiplier=account.noise_multiplier,
        expected_clients=COHORT,
        inner=compression.build_aggregator("float16"),
    ),
)
state = simple_fedavg.Trainer(process, cohort, ROUNDS, privacy=account).run()

model = simple_fedavg.to_keras_model(model_fn, state)
accuracy = np.mean(np.argmax(model(data.test[0]), 1) == data.test[1])
# The guarantee is for the weights. A round's metrics, such as its loss, carry no noise.
print(f"Test accuracy {accuracy:.1%}, with ε = {account.epsilon(ROUNDS):.1f} for each client.")
