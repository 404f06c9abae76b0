"""The table that tells each lane what to do at each step: `int32[steps, lanes, ROWS + batch]`.

A cell has the slot to read, the slot to write, the number of rows in the batch, and where each row
is in the cache. A short batch repeats its first row. An idle lane repeats the first lane's cell,
and writes to no slot.
"""

import numpy as np

READ, WRITE, COUNT, ROWS = range(4)


def num_steps(batches: np.ndarray, lanes: int) -> int:
    """Returns the fewest steps in which `lanes` lanes can run each client's batches in order."""
    return max(int(batches.max(initial=0)), -(-int(batches.sum()) // lanes))


def build(
    batches: np.ndarray, counts: np.ndarray, rows: np.ndarray, lanes: int, slots: int
) -> np.ndarray:
    """Returns a table of `num_steps` steps, by McNaughton's wrap-around rule (1959).

    The clients fill one lane after another. One that passes a lane's end takes its first batches
    at the start of the next lane, and its last ones at the end of that lane.

    Args:
        batches: How many batches each client has. Client i's slot is i.
        counts: The rows in each batch, client by client.
        rows: Where each batch's rows are, as `[batches, batch]`.
        lanes: How many clients advance at once.
        slots: The number of slots. Idle lanes write past it, and such writes are dropped.
    """
    steps = num_steps(batches, lanes)
    table = np.empty((steps, lanes, ROWS + rows.shape[1]), np.int32)
    if not steps:
        return table
    client = np.repeat(np.arange(len(batches)), batches)
    ends = np.cumsum(batches)
    starts = ends - batches
    wrapped = np.maximum(ends - (starts // steps + 1) * steps, 0)
    first = starts[client]
    place = first + (np.arange(len(client)) - first - wrapped[client]) % batches[client]
    lane, step = np.divmod(place, steps)
    cells = np.column_stack([client, client, counts, rows])
    table[step[lane == 0]] = cells[lane == 0, np.newaxis]
    table[:, :, WRITE] = slots + np.arange(lanes)
    table[step, lane] = cells
    return table
