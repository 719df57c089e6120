"""The scheduler and the passes around it, on small hand-built graphs."""

import pytest

from talweg import ops
from talweg.compiler import transforms
from talweg.compiler.analysis import find_conditions, is_identity_at_zero_gradient
from talweg.compiler.buffer import BufferSpec
from talweg.compiler.compile import schedule_graph
from talweg.compiler.materialization import insert_temporaries
from talweg.compiler.schedule import CollectiveStage, Distribution, KernelStage, LibraryStage, StepGraph
from talweg.compiler.sharding import ShardingError, insert_collectives
from talweg.compiler.storage import ROUND_TO_NEAREST, BlockFloat8Format
from talweg.graph.context import TraceContext, use_context
from talweg.graph.node import as_float, topological_sort
from talweg.graph.op import Op
from talweg.graph.shape import ELEMENT, PER_COLUMN, PER_ROW, SCALAR, Dim

WEIGHT = BufferSpec("x", "float32")
MOMENT = BufferSpec("m", "float32")
ROWS = BufferSpec("rows", "float32", PER_ROW)
STEP = BufferSpec("step", "float64", SCALAR)
x, g, m, rows = WEIGHT.load(), BufferSpec("g", "float32").load(), MOMENT.load(), ROWS.load()
t = STEP.load() + 1


@pytest.fixture(autouse=True)
def trace_matrix():
    with use_context(TraceContext(ndim=2, next_global_index=1)):
        yield


def build_schedule(stores, **fields):
    return schedule_graph(StepGraph("test", "float32", stores, **fields))


def get_stored_names(stage):
    return [buffer.name for buffer in stage.kernel.stores]


def get_loaded_names(kernel):
    return {node.attr.name for node in kernel.element_nodes if node.op is Op.LOAD}


def test_elementwise_step_is_one_kernel_without_temporaries():
    schedule = build_schedule({WEIGHT: x - (m + g) / t, MOMENT: m + g, STEP: t})
    assert len(list(schedule.stages)) == 1
    assert not schedule.temporaries and not schedule.uses_axes


def test_clipping_adds_one_phase_that_reads_only_the_gradient():
    schedule = build_schedule({WEIGHT: x - transforms.clip_by_global_norm(g, as_float(1))})
    assert [len(phase) for phase in schedule.phases] == [1, 1]
    assert get_loaded_names(schedule.kernels[0]) == {"g"}


def test_independent_reductions_share_a_pass_and_dependent_ones_do_not():
    assert len(build_schedule({WEIGHT: x - ops.norm(x) / ops.norm(g) * g}).kernels) == 2
    assert len(build_schedule({WEIGHT: x - g / ops.norm(g - ops.sum(g))}).kernels) == 3


def test_reduction_is_delayed_to_the_last_pass_that_can_hold_it():
    clipped = transforms.clip_by_global_norm(g, as_float(1))
    first, second, _ = build_schedule({WEIGHT: x - ops.norm(x) / ops.norm(clipped) * clipped}).kernels
    assert (get_loaded_names(first), get_loaded_names(second)) == ({"g"}, {"g", "x"})


def test_state_is_stored_after_every_read_and_the_step_count_last():
    new_rows = rows + ops.sum(g, axis=-1) / t
    stages = list(build_schedule({STEP: t, ROWS: new_rows, WEIGHT: x - g * rows / t}).stages)
    assert list(map(get_stored_names, stages)) == [[], ["x"], ["rows", "step"]]


def test_predicate_guards_every_kernel_after_the_phase_that_computes_it():
    schedule = build_schedule({WEIGHT: x - g / ops.norm(g)}, predicate=transforms.has_finite_norm(g))
    assert [kernel.predicate is not None for kernel in schedule.kernels] == [False, True, True]


def test_chained_global_sums_take_one_phase_each():
    first = ops.global_sum(g**2)
    schedule = build_schedule({WEIGHT: x - g / ops.global_sum(abs(g) / first) / ops.global_sum(x)})
    assert schedule.global_sums == [[1, 3], [2]]


def test_outputs_need_no_pass_of_their_own():
    schedule = build_schedule({WEIGHT: x - g}, outputs=transforms.compute_squared_norms(x, g, x - g))
    assert len(schedule.kernels) == 1 and len(schedule.outputs) == 3


def test_chained_library_ops_share_a_stage_and_store_only_their_result():
    before, library, after = build_schedule({WEIGHT: x - g @ g.T @ g}).stages
    assert (type(before), type(library), type(after)) == (KernelStage, LibraryStage, KernelStage)
    assert [buffer.shape for buffer in library.stores] == [ELEMENT]


def test_library_op_under_one_branch_gets_a_predicate():
    product = g @ g.T @ g
    conditional = build_schedule({WEIGHT: ops.where(t % 2 == 0, product, x)})
    also_used_elsewhere = build_schedule({WEIGHT: ops.where(t % 2 == 0, product, x), MOMENT: product})
    assert conditional.has_conditional_stages and not also_used_elsewhere.has_conditional_stages


def test_find_conditions_tells_the_branches_apart():
    is_first = t == 1
    conditions = find_conditions([ops.where(is_first, g + x, g * m)])
    assert conditions[x] is is_first and conditions[m] is ~is_first and conditions[g] is None


def test_broadcast_formula_is_materialized_but_a_loaded_row_is_not():
    def count_temporaries(value):
        graph = insert_temporaries(StepGraph("test", "float32", {WEIGHT: value}))
        return sum(node.op is Op.MATERIALIZE for node in topological_sort(graph.roots))

    assert (count_temporaries(x * rows), count_temporaries(x * ops.sqrt(rows + 1))) == (0, 1)


def test_8bit_state_never_shares_a_kernel_with_row_indexing():
    moment_format = BlockFloat8Format("m", is_signed=True)
    moment = moment_format.load() + g
    stores = {WEIGHT: x - moment / ops.norm(moment, axis=-1)} | moment_format.store(moment, ROUND_TO_NEAREST)
    kinds = {(kernel.is_tiled, kernel.has_block_buffers) for kernel in build_schedule(stores).kernels}
    assert (True, True) not in kinds and {(True, False), (False, True)} <= kinds


@pytest.mark.parametrize(
    ("dim", "expected"),
    [(Dim.ROWS, {PER_COLUMN, SCALAR}), (Dim.COLUMNS, {PER_ROW, SCALAR}), (Dim.BATCH, {SCALAR})],
)
def test_only_sums_over_the_sharded_dimension_are_all_reduced(dim, expected):
    schedule = build_schedule({WEIGHT: x - ops.sum(g, axis=-1) * ops.sum(g, axis=-2) * ops.sum(x)})
    collectives = [
        stage
        for stage in insert_collectives(schedule, frozenset({dim})).stages
        if isinstance(stage, CollectiveStage)
    ]
    assert {buffer.shape for stage in collectives for buffer in stage.buffers} == expected


@pytest.mark.parametrize(
    ("dim", "expected"), [(Dim.ROWS, Distribution.OWNER), (Dim.BATCH, Distribution.LOCAL)]
)
def test_sharded_matrices_are_orthogonalized_by_their_owners(dim, expected):
    stages = insert_collectives(build_schedule({WEIGHT: ops.orthogonalize(g)}), frozenset({dim})).stages
    assert [stage.distribution for stage in stages if isinstance(stage, LibraryStage)] == [expected]


def test_mixing_sharded_rows_with_a_replicated_matrix_raises():
    schedule = build_schedule({WEIGHT: (g @ g.T * rows) @ g})
    with pytest.raises(ShardingError, match="sharded value"):
        insert_collectives(schedule, frozenset({Dim.ROWS}))


@pytest.mark.parametrize(
    ("build_update", "expected"),
    [
        (lambda: x - g / (m + 1), True),
        (lambda: x - g / ops.norm(g), True),
        (lambda: 0.9 * x - g, False),
        (lambda: x - g * ops.norm(x), False),
        (lambda: ops.where(t == 1, 0.9 * x, x) - g, False),
    ],
)
def test_sparse_analysis_accepts_only_updates_that_ignore_zero_gradients(build_update, expected):
    assert is_identity_at_zero_gradient({x: build_update()}, g, []) is expected
