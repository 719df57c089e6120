"""A kernel as an LLVM module of two functions.

    void run(header, gradient_addresses, inputs, thread_count, gomp_parallel)
    void process_chunks(header)

`run` computes the scalar part of every tensor, has the chunks processed, and adds up the partial sums.
"""

from typing import Any

from llvmlite import ir

from talweg.backends.interface import NO_GRADIENT
from talweg.backends.llvm.control_flow import emit_range_loop, emit_variable, emit_while_loop
from talweg.backends.llvm.emitter import FunctionEmitter, HeaderField, TargetFeatures
from talweg.backends.llvm.ops import DOUBLE, I1, I32, I64, POINTER, IRValue, VectorBuilder
from talweg.backends.llvm.unrolled_worker import UnrolledWorkerEmitter
from talweg.backends.llvm.worker import WorkerEmitter, can_reorder_lanes
from talweg.backends.tables import SumJobField, TensorField
from talweg.compiler.kernel import Kernel
from talweg.graph.node import Node
from talweg.graph.op import Op

_SUM_JOB_WIDTH = 8
MIN_PARALLEL_SIZE = 24_000
"""The elements per OpenMP thread from which another thread pays."""


def build_module(kernel: Kernel, features: TargetFeatures) -> Any:
    module = ir.Module(kernel.name)
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER]), "process_chunks")
    entry_point_type = ir.FunctionType(ir.VoidType(), [POINTER, POINTER, POINTER, I32, I64])
    entry_point = ir.Function(module, entry_point_type, "run")
    worker_class = UnrolledWorkerEmitter if kernel.matrix_size else WorkerEmitter
    worker_class(kernel, worker, features).emit_function()
    EntryPointEmitter(kernel, entry_point).emit_function(worker)
    return module


class EntryPointEmitter(FunctionEmitter):
    """Emits `run`."""

    def emit_function(self, worker: Any) -> None:
        builder = self.builder
        active_size = emit_variable(builder, I64(0))
        tensor_count = self.load_field(self.header, HeaderField.TENSOR_COUNT)
        with emit_range_loop(builder, I64(0), tensor_count) as index:
            record = self.get_record(index)
            gradient_address = self.load_field(self.args[1], index)
            builder.store(gradient_address, self.get_address(record, TensorField.GRADIENT))
            with builder.if_then(self.is_active(record)):
                self._emit_scalar_part(record)
                size = self.load_field(record, TensorField.SIZE)
                builder.store(builder.add(builder.load(active_size), size), active_size)
        self._emit_parallel_call(worker, builder.load(active_size))
        if self.kernel.has_tensor_sums:
            job_count = self.load_field(self.header, HeaderField.SUM_JOB_COUNT)
            with emit_range_loop(builder, I64(0), job_count) as index:
                self._emit_sum_job(self.get_table_entry(HeaderField.SUM_JOBS, index, len(SumJobField)))
        for slot in range(len(self.kernel.global_indices)):
            self._emit_global_sum(slot)
        builder.ret_void()

    def _emit_scalar_part(self, record: IRValue) -> None:
        builder, kernel = self.builder, self.kernel
        scalars = VectorBuilder(builder, "float64")
        values: dict[Node, IRValue] = {}
        for node in kernel.scalar_nodes:
            if node.args:
                values[node] = scalars.apply_op(node, [values[arg] for arg in node.args])
            elif node.op is Op.CONST:
                values[node] = scalars.make_constant(node)
            else:
                values[node] = self._load_leaf(node, record)

        with builder.if_else(I1(1) if kernel.predicate is None else values[kernel.predicate]) as (run, skip):
            with run:
                narrow = VectorBuilder(builder, kernel.precision)
                for node, field in self.layout.uniform_fields.items():
                    value = narrow.convert_float(values[node]) if node.dtype == "float" else values[node]
                    if node.dtype == "float" and can_reorder_lanes(kernel):  # see `PairedVectorBuilder`
                        value = narrow.bitcast_to_float(narrow.bitcast_with_short_nan(value))
                    builder.store(value, self.get_address(record, field))
                for buffer, node in kernel.stores.items():
                    if not buffer.shape:
                        address = self.load_field(record, self.layout.get_address_field(buffer), POINTER)
                        builder.store(values[node], address)
            with skip:
                builder.store(I64(NO_GRADIENT), self.get_address(record, TensorField.GRADIENT))

    def _load_leaf(self, node: Node, record: IRValue) -> IRValue:
        builder = self.builder
        if node.op is Op.PARAMETER_INDEX:
            return builder.trunc(self.load_field(record, TensorField.PARAMETER_INDEX), I32)
        if node.op is Op.LOAD:
            address = self.load_field(record, self.layout.get_address_field(node.attr), POINTER)
            return builder.load(address, typ=DOUBLE)
        inputs = self.args[2]
        if not node.attr.is_global:
            inputs = self.get_address(inputs, self.load_field(record, TensorField.INPUT_OFFSET))
        return self.load_field(inputs, node.attr.input_index, DOUBLE)

    def _emit_parallel_call(self, worker: Any, active_size: IRValue) -> None:
        builder, (header, _, _, thread_count, gomp_parallel) = self.builder, self.args
        finished_count = self.get_address(header, HeaderField.FINISHED_CHUNK_COUNT)
        builder.store(I64(0), finished_count)
        builder.atomic_rmw("xchg", self.get_address(header, HeaderField.NEXT_CHUNK), I64(0), "release")
        # If few tensors have a gradient, threads would only contend for chunks that they then skip.
        is_large = builder.icmp_signed(">=", active_size, I64(MIN_PARALLEL_SIZE))
        uses_openmp = builder.and_(is_large, builder.icmp_signed("!=", gomp_parallel, I64(0)))
        with builder.if_else(uses_openmp) as (with_openmp, without_openmp):
            with with_openmp:
                signature = ir.FunctionType(ir.VoidType(), [worker.type, POINTER, I32, I32])
                function = builder.inttoptr(gomp_parallel, signature.as_pointer())
                builder.call(function, [worker, header, thread_count, I32(0)])
            with without_openmp:
                builder.call(worker, [header])
        chunk_count = self.load_field(header, HeaderField.CHUNK_COUNT)
        with emit_while_loop(builder) as break_unless:  # wait for the chunks that worker threads claimed
            finished = builder.load_atomic(finished_count, "acquire", 8, typ=I64)
            break_unless(builder.icmp_signed("<", finished, chunk_count))

    def _emit_sum_job(self, job: IRValue) -> None:
        builder = self.builder
        fields = {field: self.load_field(job, field) for field in SumJobField}
        record = self.get_record(fields[SumJobField.TENSOR])
        outputs = self.load_field(record, fields[SumJobField.OUTPUT_FIELD], POINTER)
        outputs = self.get_address(outputs, fields[SumJobField.OUTPUT_OFFSET])
        count = builder.select(self.is_active(record), fields[SumJobField.COUNT], I64(0))
        length = fields[SumJobField.LENGTH]
        vector_length = builder.and_(length, I64(-_SUM_JOB_WIDTH))
        for start, stop, width in ((I64(0), vector_length, _SUM_JOB_WIDTH), (vector_length, length, 1)):
            with emit_range_loop(builder, start, stop, width) as index:
                first = self.get_partial_address(builder.add(fields[SumJobField.PARTIAL_OFFSET], index))
                total = self._emit_strided_sum(first, count, fields[SumJobField.STRIDE], width)
                builder.store(total, self.get_address(outputs, index), align=8)

    def _emit_global_sum(self, slot: int) -> None:
        chunk_count = self.load_field(self.header, HeaderField.CHUNK_COUNT)
        total = self._emit_strided_sum(self.get_total_address(slot, I64(0)), chunk_count, I64(1))
        totals = self.load_field(self.header, HeaderField.TOTALS, POINTER)
        self.builder.store(total, self.get_address(totals, slot))

    def _emit_strided_sum(self, first: IRValue, count: IRValue, stride: IRValue, width: int = 1) -> IRValue:
        builder = self.builder
        term_type = DOUBLE if width == 1 else ir.VectorType(DOUBLE, width)
        total = emit_variable(builder, term_type(None))
        with emit_range_loop(builder, I64(0), count) as index:
            term = builder.load(self.get_address(first, builder.mul(index, stride)), typ=term_type, align=8)
            builder.store(builder.fadd(builder.load(total), term), total)
        return builder.load(total)
