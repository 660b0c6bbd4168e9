"""What each value in a project is, and where it lives. Rules import from here alone."""

from dpfix.analysis import hints
from dpfix.analysis.domain.conditions import exclude_each_other, implies, simple_tests
from dpfix.analysis.domain.events import Event, Happening
from dpfix.analysis.domain.evidence import Subject, passes_through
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
    Value,
    Wrapper,
    constant_of,
    force,
    forced_leaves,
    leaves,
    options,
    stored_constant,
    tensors_in,
    wrappers_in,
)
from dpfix.analysis.interpreter.functions import MAX_DEPTH, MAX_REPEATS
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.caches import SHARED_STORE
from dpfix.analysis.libraries.devices import defaults_to_gpu, legacy_type
from dpfix.analysis.libraries.parallel import wraps_in
from dpfix.analysis.libraries.rnn import PACK, UNPACK_SEQUENCE
from dpfix.analysis.libraries.settings import setting
from dpfix.analysis.libraries.sizes import is_longest
from dpfix.analysis.libraries.stale import OWN_LAYER
from dpfix.analysis.libraries.switches import asks_for_cuda, is_switched_off, known_outcome
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.imports import Imports
from dpfix.analysis.project.packages import canonical
from dpfix.analysis.project.scopes import Class, File, Function
from dpfix.analysis.project.syntax import Located
from dpfix.analysis.project.workspace import Workspace
from dpfix.analysis.queries.anchors import (
    Context,
    anchor_for,
    context_of,
    device_in_scope,
    is_likely_the_input,
    is_on_the_replica,
    is_sure_tensor,
    presumed_argument,
)
from dpfix.analysis.queries.buffer_hazards import buffer_obstacle
from dpfix.analysis.queries.callers import call_without_moving, constructing_scripts
from dpfix.analysis.queries.checkpoint_keys import (
    LOAD,
    checkpoints_for,
    may_change_keys,
    model_kinds,
    runs_that_load,
)
from dpfix.analysis.queries.container_uses import (
    ITERATORS,
    followed,
    is_truth_test,
    is_unpacked,
    only_reads,
)
from dpfix.analysis.queries.hiding import reason_to_stay_hidden
from dpfix.analysis.queries.holders import (
    Holder,
    find_holders,
    held_layers,
    holds_parameters,
    is_container,
    registration_of,
)
from dpfix.analysis.queries.model_calls import casts_a_model
from dpfix.analysis.queries.outside import Mixing, mixings_outside_forward
from dpfix.analysis.queries.parameter_hazards import parameter_risk, would_be_overwritten
from dpfix.analysis.queries.placement import may_place_itself, spans_devices
from dpfix.analysis.queries.uses import (
    are_related,
    attribute_uses,
    has_unseen_callers,
    is_changed_after,
    is_reflected,
    is_shared_helper,
    is_surely_of,
    may_be_reassigned,
    stores_outside_itself,
    walks_own_children,
)
from dpfix.analysis.queries.weights import Weight, is_replaced, weight_anchor
from dpfix.analysis.queries.wrapping import (
    Wrapping,
    batch_rows,
    called_paths,
    contents,
    device_ids,
    named_arguments,
    split_dim,
    uses_one_gpu,
    wrapped_calls,
    wrapping,
)
from dpfix.analysis.runs.starts import Summary

__all__ = [
    "ITERATORS",
    "LOAD",
    "MAX_DEPTH",
    "MAX_REPEATS",
    "OWN_LAYER",
    "PACK",
    "SHARED_STORE",
    "UNKNOWN",
    "UNPACK_SEQUENCE",
    "Assignment",
    "Attribute",
    "Checkpoint",
    "Class",
    "Context",
    "Device",
    "Distributed",
    "Event",
    "Facts",
    "File",
    "Function",
    "Happening",
    "Holder",
    "Imports",
    "Items",
    "Lazy",
    "Loader",
    "Located",
    "Meeting",
    "Mixing",
    "Module",
    "Move",
    "Object",
    "Optimizer",
    "Origin",
    "Partial",
    "Place",
    "Plain",
    "Program",
    "Routine",
    "Site",
    "Subject",
    "Summary",
    "Tensor",
    "Value",
    "Weight",
    "Workspace",
    "Wrapper",
    "Wrapping",
    "Write",
    "anchor_for",
    "are_related",
    "asks_for_cuda",
    "attribute_uses",
    "batch_rows",
    "buffer_obstacle",
    "call_without_moving",
    "called_paths",
    "canonical",
    "casts_a_model",
    "checkpoints_for",
    "constant_of",
    "constructing_scripts",
    "contents",
    "context_of",
    "defaults_to_gpu",
    "device_ids",
    "device_in_scope",
    "exclude_each_other",
    "find_holders",
    "followed",
    "force",
    "forced_leaves",
    "has_unseen_callers",
    "held_layers",
    "hints",
    "holds_parameters",
    "implies",
    "is_changed_after",
    "is_container",
    "is_likely_the_input",
    "is_longest",
    "is_on_the_replica",
    "is_reflected",
    "is_replaced",
    "is_shared_helper",
    "is_sure_tensor",
    "is_surely_of",
    "is_switched_off",
    "is_truth_test",
    "is_unpacked",
    "known_outcome",
    "leaves",
    "legacy_type",
    "may_be_reassigned",
    "may_change_keys",
    "may_place_itself",
    "mixings_outside_forward",
    "model_kinds",
    "named_arguments",
    "only_reads",
    "options",
    "parameter_risk",
    "passes_through",
    "presumed_argument",
    "reason_to_stay_hidden",
    "registration_of",
    "runs_that_load",
    "setting",
    "simple_tests",
    "spans_devices",
    "split_dim",
    "stored_constant",
    "stores_outside_itself",
    "syntax",
    "tensors_in",
    "torch_api",
    "uses_one_gpu",
    "walks_own_children",
    "weight_anchor",
    "would_be_overwritten",
    "wrapped_calls",
    "wrappers_in",
    "wrapping",
    "wraps_in",
]
