"""Trains with TFF's differentially private aggregator, and states the privacy that it spent."""

import dp_accounting
import numpy as np

import fed_data
import fed_runtime
import simple_fedavg
from fed_core.imports import tf, tff

ROUNDS, SHARE, NOISE = 40, 0.2, 1.5

data = fed_data.load_dataset("digits", partition="iid", num_clients=400)
clients = [fed_runtime.batched(rows, 10) for rows in data.clients.values()]
secret = np.random.default_rng()  # Who took part must not be guessable.
loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def model_fn():
    layers = tf.keras.layers
    return tf.keras.Sequential([layers.Flatten(input_shape=(8, 8, 1)), layers.Dense(10)])


def cohort(round_number):
    """Each client takes part with probability SHARE, as the accountant assumes."""
    return [client for client in clients if secret.random() < SHARE]


process = simple_fedavg.build_fed_avg(
    model_fn,
    loss,
    data.input_spec,
    client_optimizer=tff.learning.optimizers.build_sgdm(1.0),
    aggregator=tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(
        noise_multiplier=NOISE, clients_per_round=SHARE * len(clients), clip=2.0
    ),
)
state = simple_fedavg.Trainer(process, cohort, ROUNDS).run()

model = simple_fedavg.to_keras_model(model_fn, state)
accuracy = np.mean(np.argmax(model(data.test[0]), 1) == data.test[1])
one_round = dp_accounting.PoissonSampledDpEvent(SHARE, dp_accounting.GaussianDpEvent(NOISE))
epsilon = dp_accounting.rdp.RdpAccountant().compose(one_round, ROUNDS).get_epsilon(1e-3)
# The guarantee is for the weights. A round's metrics, such as its loss, carry no noise.
print(f"Test accuracy {accuracy:.1%}, with ε = {epsilon:.1f} for each client at δ = 0.001.")
