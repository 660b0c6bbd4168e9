"""What each value in a project is, and where it lives. Rules import from here alone."""

from dpfix.analysis import hints
from dpfix.analysis.domain.conditions import exclude_each_other, implies, simple_tests
from dpfix.analysis.domain.events import Event, Happening
from dpfix.analysis.domain.evidence import Coverage, passes_through
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.strays import Meeting, Move, Origin, Write
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Assignment,
    Attribute,
    Checkpoint,
    Device,
    Distributed,
    Items,
    Lazy,
    Loader,
    Module,
    Object,
    Optimizer,
    Partial,
    Place,
    Plain,
    Routine,
    Site,
    Tensor,
    Type,
    Value,
    Wrapper,
    any_wrappers_in,
    constant_of,
    force,
    forced_leaves,
    is_none,
    leaves,
    options,
    stored_constant,
    tensors_in,
    wrappers_in,
)
from dpfix.analysis.interpreter.functions import MAX_DEPTH, MAX_REPEATS
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.caches import OWN_STORE, SHARED_STORE
from dpfix.analysis.libraries.checkpoints import sources_of
from dpfix.analysis.libraries.devices import defaults_to_gpu, legacy_type
from dpfix.analysis.libraries.module_methods import METHOD_CALL
from dpfix.analysis.libraries.parallel import DISTRIBUTED_READ, wraps_in
from dpfix.analysis.libraries.rank_run import PROCESSES, SPAWN, TorchSampler
from dpfix.analysis.libraries.rnn import PACK, UNPACK_SEQUENCE
from dpfix.analysis.libraries.settings import setting
from dpfix.analysis.libraries.sizes import is_longest
from dpfix.analysis.libraries.stale import OWN_LAYER
from dpfix.analysis.libraries.switches import asks_for_cuda, is_switched_off, known_outcome
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.imports import Imports
from dpfix.analysis.project.observed import Observed
from dpfix.analysis.project.packages import canonical
from dpfix.analysis.project.scopes import Class, File, Function
from dpfix.analysis.project.syntax import Located
from dpfix.analysis.project.workspace import Workspace
from dpfix.analysis.queries import dropped, inputs, mutations, samples
from dpfix.analysis.queries.across_samples import sample_mixings
from dpfix.analysis.queries.anchors import (
    Context,
    anchor_for,
    context_of,
    device_in_scope,
    is_on_the_replica,
    is_sure_tensor,
    may_be_presumed,
    presumed_argument,
)
from dpfix.analysis.queries.argument_sources import (
    binding,
    source_of,
    unconverted,
    variable_mentions,
)
from dpfix.analysis.queries.argument_uses import (
    Use,
    argument_uses,
    library_takes_none,
    parameter_uses,
    passed_for,
)
from dpfix.analysis.queries.assumed_wraps import scripts_as_if_wrapped
from dpfix.analysis.queries.batch_objects import fields_computed_with, may_be_a_named_tuple
from dpfix.analysis.queries.batch_trace import Entry, Squeezed, Trace, is_bare_squeeze
from dpfix.analysis.queries.buffer_hazards import buffer_obstacle
from dpfix.analysis.queries.callers import call_without_moving, constructing_scripts
from dpfix.analysis.queries.checkpoint_keys import (
    LOAD,
    Mismatch,
    checkpoints_for,
    dependent_loads,
    has_prefix,
    may_change_keys,
    mismatches,
    reads_own_files,
    receivers_at,
    runs_that_load,
)
from dpfix.analysis.queries.computation import Term, TermScope
from dpfix.analysis.queries.container_uses import (
    ITERATORS,
    followed,
    is_truth_test,
    is_unpacked,
    only_reads,
)
from dpfix.analysis.queries.copies import copies_a_model, pickles_a_model
from dpfix.analysis.queries.forward_calls import all_forward_calls, forward_calls
from dpfix.analysis.queries.hiding import reason_to_stay_hidden
from dpfix.analysis.queries.holders import (
    Holder,
    find_holders,
    held_layers,
    holds_parameters,
    is_container,
    registration_of,
)
from dpfix.analysis.queries.hooks import replicated_hooks
from dpfix.analysis.queries.inputs import Fault, Input, inputs_of, is_python_data, per_sample_parts
from dpfix.analysis.queries.inspections import inspections
from dpfix.analysis.queries.layouts import (
    Layout,
    argument_layouts,
    has_time_major_input,
    result_layout,
    trace_of,
    values_passed,
)
from dpfix.analysis.queries.migration.code import Code, is_main
from dpfix.analysis.queries.migration.effects import Effect
from dpfix.analysis.queries.migration.program import Obstacle, TrainingProgram, training_program
from dpfix.analysis.queries.model_calls import casts_a_model
from dpfix.analysis.queries.outside import OutsideMixing, mixings_outside_forward
from dpfix.analysis.queries.parameter_hazards import parameter_risk, would_be_overwritten
from dpfix.analysis.queries.per_gpu import Output, OutputEntry, PerGpu, PerGpuUse, per_gpu
from dpfix.analysis.queries.placement import (
    default_moves_of_wrappers,
    may_place_itself,
    spans_devices,
    unpickled_on_the_cpu,
)
from dpfix.analysis.queries.ranks.definitions import definitions_of
from dpfix.analysis.queries.ranks.dependence import may_differ, may_skip_ranks
from dpfix.analysis.queries.ranks.gpus import (
    SharedGpu,
    hides_gpus,
    is_one_gpu,
    own_gpu,
    shared_by_batches,
    shared_by_models,
    uses_gpus,
    without_own_gpu,
)
from dpfix.analysis.queries.ranks.gradients import unshared_training
from dpfix.analysis.queries.ranks.guards import guards_at, local_parents
from dpfix.analysis.queries.ranks.jobs import Job, jobs_using
from dpfix.analysis.queries.ranks.local_rank import (
    fixed_gpus_in,
    is_bound_at,
    is_for_torchrun,
    local_rank_at,
)
from dpfix.analysis.queries.ranks.loops import (
    Feed,
    distributed_samplers,
    feeds_of,
    reads_all_data,
    samplers_of,
    unchanging_samplers,
)
from dpfix.analysis.queries.ranks.per_rank import RANKS, per_rank
from dpfix.analysis.queries.ranks.sources import all_ranks_agree, makers_of
from dpfix.analysis.queries.ranks.stops import LoneStop, lone_stops
from dpfix.analysis.queries.ranks.unused import unused_weights
from dpfix.analysis.queries.ranks.waiting import COLLECTIVES, lone_collectives
from dpfix.analysis.queries.reductions import reduction_of
from dpfix.analysis.queries.size_sources import defaulted_parameter, size_sources, stored_value
from dpfix.analysis.queries.split_obstacles import split_obstacles
from dpfix.analysis.queries.trained_models import (
    Trainee,
    Trainees,
    TrainingCall,
    innermost_loop,
    trainees_of,
)
from dpfix.analysis.queries.training import Bypass, as_forward, bypasses, may_get_another_model
from dpfix.analysis.queries.uses import (
    are_related,
    attribute_uses,
    has_unseen_callers,
    is_changed_after,
    is_reflected,
    is_shared_helper,
    is_surely_of,
    is_without_gradients,
    may_be_reassigned,
    stores_outside_itself,
    subclasses,
    walks_own_children,
)
from dpfix.analysis.queries.weights import Weight, is_replaced, weight_anchor
from dpfix.analysis.queries.wrapping import (
    Wrapping,
    bare_calls,
    batch_rows,
    called_paths,
    contents,
    device_ids,
    distributed_classes,
    files_run_by,
    is_wrapped,
    named_arguments,
    split_dim,
    uses_one_gpu,
    wrapped_calls,
    wrapping,
)
from dpfix.analysis.runs.parameters import supplied_arguments
from dpfix.analysis.runs.starts import Summary

__all__ = [
    "COLLECTIVES",
    "DISTRIBUTED_READ",
    "ITERATORS",
    "LOAD",
    "MAX_DEPTH",
    "MAX_REPEATS",
    "METHOD_CALL",
    "OWN_LAYER",
    "OWN_STORE",
    "PACK",
    "PROCESSES",
    "RANKS",
    "SHARED_STORE",
    "SPAWN",
    "UNKNOWN",
    "UNPACK_SEQUENCE",
    "Assignment",
    "Attribute",
    "Bypass",
    "Checkpoint",
    "Class",
    "Code",
    "Context",
    "Coverage",
    "Device",
    "Distributed",
    "Effect",
    "Entry",
    "Event",
    "Facts",
    "Fault",
    "Feed",
    "File",
    "Function",
    "Happening",
    "Holder",
    "Imports",
    "Input",
    "Items",
    "Job",
    "Layout",
    "Lazy",
    "Loader",
    "Located",
    "LoneStop",
    "Meeting",
    "Mismatch",
    "Module",
    "Move",
    "Object",
    "Observed",
    "Obstacle",
    "Optimizer",
    "Origin",
    "Output",
    "OutputEntry",
    "OutsideMixing",
    "Partial",
    "PerGpu",
    "PerGpuUse",
    "Place",
    "Plain",
    "Program",
    "Routine",
    "SharedGpu",
    "Site",
    "Squeezed",
    "Summary",
    "Tensor",
    "Term",
    "TermScope",
    "TorchSampler",
    "Trace",
    "Trainee",
    "Trainees",
    "TrainingCall",
    "TrainingProgram",
    "Type",
    "Use",
    "Value",
    "Weight",
    "Workspace",
    "Wrapper",
    "Wrapping",
    "Write",
    "all_forward_calls",
    "all_ranks_agree",
    "anchor_for",
    "any_wrappers_in",
    "are_related",
    "argument_layouts",
    "argument_uses",
    "as_forward",
    "asks_for_cuda",
    "attribute_uses",
    "bare_calls",
    "batch_rows",
    "binding",
    "buffer_obstacle",
    "bypasses",
    "call_without_moving",
    "called_paths",
    "canonical",
    "casts_a_model",
    "checkpoints_for",
    "constant_of",
    "constructing_scripts",
    "contents",
    "context_of",
    "copies_a_model",
    "default_moves_of_wrappers",
    "defaulted_parameter",
    "defaults_to_gpu",
    "definitions_of",
    "dependent_loads",
    "device_ids",
    "device_in_scope",
    "distributed_classes",
    "distributed_samplers",
    "dropped",
    "exclude_each_other",
    "feeds_of",
    "fields_computed_with",
    "files_run_by",
    "find_holders",
    "fixed_gpus_in",
    "followed",
    "force",
    "forced_leaves",
    "forward_calls",
    "guards_at",
    "has_prefix",
    "has_time_major_input",
    "has_unseen_callers",
    "held_layers",
    "hides_gpus",
    "hints",
    "holds_parameters",
    "implies",
    "innermost_loop",
    "inputs",
    "inputs_of",
    "inspections",
    "is_bare_squeeze",
    "is_bound_at",
    "is_changed_after",
    "is_container",
    "is_for_torchrun",
    "is_longest",
    "is_main",
    "is_none",
    "is_on_the_replica",
    "is_one_gpu",
    "is_python_data",
    "is_reflected",
    "is_replaced",
    "is_shared_helper",
    "is_sure_tensor",
    "is_surely_of",
    "is_switched_off",
    "is_truth_test",
    "is_unpacked",
    "is_without_gradients",
    "is_wrapped",
    "jobs_using",
    "known_outcome",
    "leaves",
    "legacy_type",
    "library_takes_none",
    "local_parents",
    "local_rank_at",
    "lone_collectives",
    "lone_stops",
    "makers_of",
    "may_be_a_named_tuple",
    "may_be_presumed",
    "may_be_reassigned",
    "may_change_keys",
    "may_differ",
    "may_get_another_model",
    "may_place_itself",
    "may_skip_ranks",
    "mismatches",
    "mixings_outside_forward",
    "mutations",
    "named_arguments",
    "only_reads",
    "options",
    "own_gpu",
    "parameter_risk",
    "parameter_uses",
    "passed_for",
    "passes_through",
    "per_gpu",
    "per_rank",
    "per_sample_parts",
    "pickles_a_model",
    "presumed_argument",
    "reads_all_data",
    "reads_own_files",
    "reason_to_stay_hidden",
    "receivers_at",
    "reduction_of",
    "registration_of",
    "replicated_hooks",
    "result_layout",
    "runs_that_load",
    "sample_mixings",
    "samplers_of",
    "samples",
    "scripts_as_if_wrapped",
    "setting",
    "shared_by_batches",
    "shared_by_models",
    "simple_tests",
    "size_sources",
    "source_of",
    "sources_of",
    "spans_devices",
    "split_dim",
    "split_obstacles",
    "stored_constant",
    "stored_value",
    "stores_outside_itself",
    "subclasses",
    "supplied_arguments",
    "syntax",
    "tensors_in",
    "torch_api",
    "trace_of",
    "trainees_of",
    "training_program",
    "unchanging_samplers",
    "unconverted",
    "unpickled_on_the_cpu",
    "unshared_training",
    "unused_weights",
    "uses_gpus",
    "uses_one_gpu",
    "values_passed",
    "variable_mentions",
    "walks_own_children",
    "weight_anchor",
    "without_own_gpu",
    "would_be_overwritten",
    "wrapped_calls",
    "wrappers_in",
    "wrapping",
    "wraps_in",
]
