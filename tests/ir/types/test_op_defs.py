from pathlib import Path

import pytest
import tensorflow as tf

from graphrewrite import ops
from graphrewrite.ir.types.op_defs import Op
from graphrewrite.runtime import registry

GOLDEN = Path(__file__).parents[3] / "testdata" / "op_purity.txt"
GOLDEN_VERSION = "2.22."


def verdicts():
    """For each op that is not registered as stateful, whether passes take it to be pure."""
    # The rest of the registry depends on the build, and on the libraries that have been loaded.
    names = sorted(set(registry.op_names()) & set(dir(tf.raw_ops)))
    ops = (Op(registry.find_op(name), is_registered=True) for name in names)
    return {op.name: "pure" if op.is_pure else "impure" for op in ops if not op.is_stateful}


@pytest.mark.skipif(not tf.__version__.startswith(GOLDEN_VERSION), reason="another registry")
def test_the_purity_of_every_op_is_as_recorded(golden):
    golden(GOLDEN, "".join(f"{name} {verdict}\n" for name, verdict in verdicts().items()))


def test_no_op_without_outputs_is_pure_but_noop():
    pure = (name for name, verdict in verdicts().items() if verdict == "pure")
    assert [name for name in pure if not registry.find_op(name).output_arg] == ["NoOp"]


def test_every_member_of_a_family_is_an_op():
    families = [family for family in vars(ops).values() if isinstance(family, frozenset)]
    assert not set().union(*families) - set(registry.op_names())
