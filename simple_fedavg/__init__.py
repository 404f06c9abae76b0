"""Federated averaging: the round, client sampling, evaluation and the training loop."""

from simple_fedavg.aggregation.mean import MeanFactory
from simple_fedavg.aggregation.private_mean import PrivateMeanFactory
from simple_fedavg.aggregation.probabilities import inclusion_probabilities
from simple_fedavg.aggregation.robust.centered_clip import CenteredClip
from simple_fedavg.aggregation.robust.factory import RobustFactory
from simple_fedavg.aggregation.robust.geometric_median import GeometricMedian
from simple_fedavg.aggregation.robust.krum import Krum
from simple_fedavg.aggregation.robust.majority_vote import MajorityVote
from simple_fedavg.aggregation.robust.median import Median
from simple_fedavg.aggregation.robust.mixing import Bucketing, NearestNeighbours
from simple_fedavg.aggregation.robust.rule import RobustRule, Votes
from simple_fedavg.aggregation.robust.table import MIXINGS, ROBUST_RULES
from simple_fedavg.aggregation.robust.trimmed_mean import TrimmedMean
from simple_fedavg.aggregation.sampling import ImportanceSamplingFactory, UniformSamplingFactory
from simple_fedavg.attacks.attackers import Attackers
from simple_fedavg.attacks.kinds import (
    ATTACKS,
    Alie,
    Attack,
    GaussianNoise,
    Ipm,
    LabelFlip,
    SignFlip,
)
from simple_fedavg.clients.dp_sgd import DpSgd
from simple_fedavg.clients.fed_nova import FedNova
from simple_fedavg.clients.fed_prox import FedProx
from simple_fedavg.clients.kept_optimizer import KeptOptimizer
from simple_fedavg.clients.rule import ClientRule, LocalResult, Outcome, Step
from simple_fedavg.clients.scaffold import Scaffold
from simple_fedavg.clients.scallion import Scallion
from simple_fedavg.cohorts.cohort import Cohort
from simple_fedavg.cohorts.drawing import CohortSampler
from simple_fedavg.cohorts.network import Network, Speeds
from simple_fedavg.cohorts.prefetch import prefetched
from simple_fedavg.evaluation import build_fed_eval, build_personal_eval, build_streamed_eval
from simple_fedavg.fed_avg import build_fed_avg
from simple_fedavg.fine_tuning import build_fine_tuning
from simple_fedavg.keras_model.class_weights import ClassWeightedLoss, balanced_class_weights
from simple_fedavg.keras_model.export import to_keras_model
from simple_fedavg.keras_model.metrics import (
    classification_metrics,
    multi_target_metrics,
    regression_metrics,
)
from simple_fedavg.nesterov import Nesterov
from simple_fedavg.process import StatefulProcess
from simple_fedavg.relay import Relay
from simple_fedavg.subspace import SubspaceBasis
from simple_fedavg.training.budgets import ByteBudget
from simple_fedavg.training.buffer import Buffer
from simple_fedavg.training.checkpoints import Checkpoints
from simple_fedavg.training.early_stopping import Best, EarlyStopping
from simple_fedavg.training.health import DivergedError
from simple_fedavg.training.personal_models import personal_weights, with_mean_local_layers
from simple_fedavg.training.privacy_account import PrivacyAccount
from simple_fedavg.training.rate_schedules import RateSchedule, scheduled_rates
from simple_fedavg.training.scores import personal_scores, scorer
from simple_fedavg.training.sinks import CsvSink, Record, Sink
from simple_fedavg.training.trainer import Trainer

__all__ = [
    "ATTACKS",
    "Alie",
    "Attack",
    "Attackers",
    "Best",
    "Bucketing",
    "Buffer",
    "ByteBudget",
    "CenteredClip",
    "Checkpoints",
    "ClassWeightedLoss",
    "ClientRule",
    "Cohort",
    "CohortSampler",
    "CsvSink",
    "DivergedError",
    "DpSgd",
    "EarlyStopping",
    "FedNova",
    "FedProx",
    "GaussianNoise",
    "GeometricMedian",
    "ImportanceSamplingFactory",
    "Ipm",
    "KeptOptimizer",
    "Krum",
    "LabelFlip",
    "LocalResult",
    "MIXINGS",
    "MajorityVote",
    "MeanFactory",
    "Median",
    "NearestNeighbours",
    "Nesterov",
    "Network",
    "Outcome",
    "PrivacyAccount",
    "PrivateMeanFactory",
    "ROBUST_RULES",
    "RateSchedule",
    "Record",
    "Relay",
    "RobustFactory",
    "RobustRule",
    "Scaffold",
    "Scallion",
    "SignFlip",
    "Sink",
    "Speeds",
    "StatefulProcess",
    "Step",
    "SubspaceBasis",
    "Trainer",
    "TrimmedMean",
    "UniformSamplingFactory",
    "Votes",
    "balanced_class_weights",
    "build_fed_avg",
    "build_fed_eval",
    "build_fine_tuning",
    "build_personal_eval",
    "build_streamed_eval",
    "classification_metrics",
    "inclusion_probabilities",
    "multi_target_metrics",
    "personal_scores",
    "personal_weights",
    "prefetched",
    "regression_metrics",
    "scheduled_rates",
    "scorer",
    "to_keras_model",
    "with_mean_local_layers",
]
