"""Every op, with its derivative beside it.

An op with settings comes as a pair: `sum_op` is the `Op` that nodes hold, and `sum` is the
function that puts a caller's axes into the one form that the op takes.
"""

from minigrad.ops.activations import *  # noqa: F403
from minigrad.ops.composed import *  # noqa: F403
from minigrad.ops.einstein import *  # noqa: F403
from minigrad.ops.elementwise import *  # noqa: F403
from minigrad.ops.indexing import *  # noqa: F403
from minigrad.ops.products import *  # noqa: F403
from minigrad.ops.reductions import *  # noqa: F403
from minigrad.ops.shapes import *  # noqa: F403
