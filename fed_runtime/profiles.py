"""How computations are compiled and run on each kind of device."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Profile:
    """Settings for one kind of device.

    Attributes:
        inline: Run a shard's ops one after another on its own thread. Otherwise TensorFlow's usual
            executor runs them, which can leave single ops on the host.
        one_dnn: Use oneDNN's kernels where they are faster.
        group_bytes: Clients whose batches have the same sizes are computed together, as many as
            have state that fits in this.
        chunk_bytes: How much client data is packed and sent to the device at a time.
    """

    inline: bool
    one_dnn: bool
    group_bytes: int
    chunk_bytes: int


CPU = Profile(inline=True, one_dnn=True, group_bytes=1 << 19, chunk_bytes=1 << 23)
GPU = Profile(inline=False, one_dnn=False, group_bytes=1 << 28, chunk_bytes=1 << 28)
