"""Turns a command's arguments into what the library takes, as `fedlean-train` does."""

from experiments import cli, compare, train
from experiments.config.settings import Config


def config(*args):
    return Config(**cli.parse(train.FLAGS, args)[0])


def planned(args):
    return compare.planned(args).entries
