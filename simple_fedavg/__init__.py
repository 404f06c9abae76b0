"""Federated averaging: the round, client sampling, evaluation and the training loop."""

from simple_fedavg.checkpoints import Checkpoints
from simple_fedavg.evaluation import build_fed_eval
from simple_fedavg.export import to_keras_model
from simple_fedavg.fed_avg import build_fed_avg
from simple_fedavg.health import DivergedError
from simple_fedavg.mean import MeanFactory
from simple_fedavg.metrics import classification_metrics, regression_metrics
from simple_fedavg.probabilities import inclusion_probabilities
from simple_fedavg.sampling import ImportanceSamplingFactory, UniformSamplingFactory
from simple_fedavg.scores import scorer
from simple_fedavg.sinks import CsvSink, Record, Sink
from simple_fedavg.trainer import Trainer

__all__ = [
    "Checkpoints",
    "CsvSink",
    "DivergedError",
    "ImportanceSamplingFactory",
    "MeanFactory",
    "Record",
    "Sink",
    "Trainer",
    "UniformSamplingFactory",
    "build_fed_avg",
    "build_fed_eval",
    "classification_metrics",
    "inclusion_probabilities",
    "regression_metrics",
    "scorer",
    "to_keras_model",
]
