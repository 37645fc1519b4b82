"""How a kernel reports bad data.

A kernel cannot raise, and the host must not stop to look at its input. So each device has a few
words that both can reach. The first kernel to find a fault writes it there, and the next host
wait raises it. The device stays usable.
"""

from refimpl.dtypes import Array
from refimpl.errors import InvalidArgumentError

#: The words: a flag that the reporter claims, the fault's code, and three numbers for its message.
WORDS = 5

BAD_LABEL = 1
BAD_SHARDS = 2
BAD_VOCAB_SIZE = 3
BAD_CLASS_WEIGHT = 4
BAD_ID = 5
UNEQUAL_SHARDS = 6

_MESSAGES = {
    BAD_LABEL: "row {0} has label {1}, which is outside the vocabulary [0, {2}) "
    "and is not ignore_index",
    BAD_SHARDS: "the ranks' shards overlap or leave a gap: they hold {1} columns, but none starts "
    "at column {0}; give each rank's vocab_start if their widths differ",
    BAD_VOCAB_SIZE: "vocab_size is {0}, but the ranks' shards hold only {1} columns",
    BAD_CLASS_WEIGHT: "class_weight has {0} entries, but must cover the whole vocabulary of {1}",
    BAD_ID: "position {0} has id {1}, which is outside the vocabulary [0, {2})",
    UNEQUAL_SHARDS: "c_softmax_with_cross_entropy needs equal shards, but the ranks' widths go "
    "from {0} to {1}; cross_entropy takes uneven ones",
}


def raise_reported(words: Array) -> None:
    """Raise the fault that ``words`` hold, if any, and clear it."""
    if words[1]:
        _, code, *numbers = words.tolist()
        words[:] = 0
        raise InvalidArgumentError(_MESSAGES[code].format(*numbers))
