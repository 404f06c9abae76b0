"""Readers, partitions, blocks and federated standardization."""

from fed_data.data import Block, FederatedData
from fed_data.options import Options
from fed_data.sources import load_dataset

__all__ = ["Block", "FederatedData", "Options", "load_dataset"]
