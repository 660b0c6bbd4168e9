"""The names of torch's functions and layers, by kind. A method stands under its function's name."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


MODULE_LIBRARIES = ("torchvision.models.", "torch_geometric.nn.", "timm.", "transformers.")
NOT_MODULES = re.compile(r"Config|Tokenizer|Processor|Extractor|Weights|[Tt]ransforms|\.data\.")
MODULE_BASES = re.compile(
    r"^torch\.jit\.ScriptModule$|\.Lightning(?:Module)$|^transformers\..*(?:Model|For[A-Z]\w+)$"
    r"|PreTrainedModel$|\.ModelMixin$|\.MessagePassing$|^mm\w+\..*\.Base(?:Module|Model)$"
    r"|^torchvision\.models\..*\b[A-Z]\w*$|^timm\.(?:models|layers)\..*\b[A-Z]\w*$"
    r"|^allennlp\..*\.Model$|^fairseq\.models\..*(?:Model|Encoder|Decoder)$|^gpytorch\..*Module$"
)

# Functions that create a tensor.
FACTORIES = _words(
    """zeros ones empty full eye arange range linspace logspace tensor as_tensor asarray
    scalar_tensor empty_strided tril_indices triu_indices hann_window hamming_window
    bartlett_window blackman_window kaiser_window fftfreq rfftfreq"""
)
RANDOM_FACTORIES = _words("rand randn randint randperm")
LEGACY_TYPES = _words(
    """Tensor FloatTensor DoubleTensor HalfTensor BFloat16Tensor LongTensor IntTensor
    ShortTensor CharTensor ByteTensor BoolTensor"""
)
MAKERS = FACTORIES | RANDOM_FACTORIES | LEGACY_TYPES
LIKE = _words("zeros_like ones_like empty_like full_like rand_like randn_like randint_like")
NEW = _words("new new_zeros new_ones new_empty new_full new_tensor")
DRAWS = _words(
    """normal_ uniform_ bernoulli_ random_ exponential_ geometric_ cauchy_ log_normal_ bernoulli
    multinomial normal poisson rand_like randn_like randint_like dropout sample rsample"""
)
DTYPES = _words(
    """float float16 float32 float64 bfloat16 half double long int int8 int16 int32 int64 uint8
    bool short complex64 complex128 cfloat cdouble"""
)
CONSTANTS = _words("pi e inf nan strided contiguous_format channels_last preserve_format")
NOT_TENSORS = re.compile(
    r"^(?:is_|get_|set_|use_|_|[A-Z])|^(?:numel|no_grad|enable_grad|inference_mode|autocast|finfo"
    r"|iinfo|manual_seed|seed|initial_seed|load|save|compile|equal|allclose|result_type|typename"
    r"|promote_types|broadcast_shapes|can_cast|dtype|vmap|cond)$"
)

# Operations whose first operand is the only tensor.
CASTS = _words(
    """float double half bfloat16 long int short byte char bool contiguous clone detach detach_
    requires_grad_ pin_memory share_memory_"""
)
ELEMENTWISE = CASTS | _words(
    """abs neg exp log log2 log10 log1p expm1 sqrt rsqrt square reciprocal sin cos tan tanh sigmoid
    relu relu6 elu selu gelu silu leaky_relu softplus softmax log_softmax floor ceil round sign erf
    dropout logical_not isnan isinf tril triu cumsum cumprod flip roll zero_ fill_ normalize"""
)
RESHAPES = _words(
    """view reshape expand repeat tile permute transpose t squeeze unsqueeze flatten unflatten
    narrow select unfold movedim swapaxes diag diagonal diag_embed resize_ broadcast_to pad
    interpolate upsample one_hot inverse"""
)
REDUCTIONS = _words("sum mean prod std var norm any all argmax argmin logsumexp amax amin trace")
EXTREMES = _words("max min median")
SEQUENCES = _words(
    """chunk split unbind tensor_split meshgrid broadcast_tensors sort topk kthvalue mode cummax
    cummin svd qr eig eigh symeig slogdet std_mean var_mean"""
)
SHAPE_OF_OTHER = _words("expand_as view_as reshape_as resize_as_")
TO_PYTHON = _words("item tolist")
QUERIES = _words(
    """size dim ndimension numel nelement stride is_contiguous is_floating_point is_complex
    element_size data_ptr backward register_hook retain_grad equal allclose"""
)
PROPERTIES = _words(
    "shape ndim dtype is_cuda requires_grad layout is_sparse is_leaf grad_fn names is_meta"
)
VIEWS = _words("data T mT H real imag grad")
JOINS = _words("cat concat concatenate stack hstack vstack dstack column_stack block_diag")

# NumPy arrays have these too, so calling one does not prove a tensor.
SHARED_WITH_NUMPY = _words(
    """sum mean prod std var any all argmax argmin max min reshape transpose squeeze flatten repeat
    clip dot cumsum cumprod round tolist item nonzero argsort trace diagonal swapaxes take ravel"""
)

# So do strings, lists, modules or common batch classes.
SHARED_WITH_OBJECTS = _words(
    """to cuda cpu split sort type add mode select normalize pad clone log dist unique where"""
)

_OF_SEVERAL_TENSORS = _words(
    """add sub mul div true_divide floor_divide pow fmod remainder eq ne lt le gt ge maximum minimum
    where clamp clip clamp_min clamp_max atan2 lerp masked_fill logical_and logical_or logical_xor
    bitwise_and bitwise_or multiply divide subtract normal matmul mm bmm mv dot outer ger inner kron
    cross masked_select masked_scatter take prelu dist gather index_select scatter index_fill
    scatter_add index_add index_copy addmm baddbmm addcmul addcdiv"""
)
METHODS = frozenset().union(
    *(ELEMENTWISE, RESHAPES, REDUCTIONS, EXTREMES, SHAPE_OF_OTHER, TO_PYTHON, QUERIES, NEW),
    *(SHARED_WITH_NUMPY, SHARED_WITH_OBJECTS, _OF_SEVERAL_TENSORS),
    _words("chunk unbind topk numpy type_as get_device copy_ repeat_interleave unique to_dense"),
) - _words("dropout interpolate upsample")
NUMPY_ONLY = _words("astype tobytes toarray todense tocoo")
STRING_METHODS = _words("lower upper strip lstrip rstrip startswith endswith")
LIST_METHODS = _words("append extend insert pop index count copy reverse remove clear")
DICT_METHODS = _words("items keys values get update setdefault")

# What rebuilds a distribution: each is a constructor argument, and an attribute.
DISTRIBUTION_ARGUMENTS = {
    **dict.fromkeys(_words("Normal LogNormal Laplace Cauchy Gumbel"), ("loc", "scale")),
    "MultivariateNormal": ("loc", "scale_tril"),
    "Uniform": ("low", "high"),
    "Beta": ("concentration1", "concentration0"),
    "Gamma": ("concentration", "rate"),
    "Dirichlet": ("concentration",),
    "Exponential": ("rate",),
}

# Layers, with the attribute that holds a weight whatever the constructor's arguments are.
WEIGHTS = {
    **dict.fromkeys(
        _words(
            """Linear Bilinear Embedding EmbeddingBag PReLU Conv1d Conv2d Conv3d ConvTranspose1d
            ConvTranspose2d ConvTranspose3d"""
        ),
        "weight",
    ),
    **dict.fromkeys(_words("LSTM GRU RNN"), "weight_ih_l0"),
    **dict.fromkeys(_words("LSTMCell GRUCell RNNCell"), "weight_ih"),
    "MultiheadAttention": "out_proj.weight",
    "TransformerEncoderLayer": "linear1.weight",
    "TransformerDecoderLayer": "linear1.weight",
}
STATEFUL_LAYERS = re.compile(r"^(?:Lazy|Transformer|RMSNorm|AdaptiveLogSoftmax)")
RECURRENT = _words("LSTM GRU RNN")
TUPLE_LAYERS = RECURRENT | _words("LSTMCell MultiheadAttention")
KEEPS_LEADING_DIMS = re.compile(
    r"^(?:Embedding|Linear|Tanh|Sigmoid|SiLU|Mish|Flatten|Upsample|Identity)$"
    r"|^(?:Conv|Dropout|Hard)|Norm|Pool|ReLU|ELU|Soft|Pad"
)
RETURNS_MODULE = _words("train eval float double half bfloat16 apply requires_grad_ share_memory")
MODULE_ATTRIBUTES = RETURNS_MODULE | _words(
    """add_module buffers children compile cpu cuda dump_patches extra_repr forward get_buffer
    get_parameter get_submodule load_state_dict modules named_buffers named_children named_modules
    named_parameters parameters register_backward_hook register_buffer register_forward_hook
    register_forward_pre_hook register_full_backward_hook register_module register_parameter
    state_dict to to_empty training type xpu ipu mtia zero_grad"""
)
MODULE_DICT_ATTRIBUTES = MODULE_ATTRIBUTES | _words("clear items keys pop update values")
WRAPPER_ATTRIBUTES = MODULE_ATTRIBUTES | _words(
    "module device_ids output_device dim src_device_obj scatter gather replicate parallel_apply"
)
DISTRIBUTED_ATTRIBUTES = WRAPPER_ATTRIBUTES | _words(
    """broadcast_bucket_size broadcast_buffers bucket_bytes_cap bucket_bytes_cap_default device
    device_mesh device_type find_unused_parameters gradient_as_bucket_view is_multi_device_module
    join join_device join_hook join_process_group logger mixed_precision modules_buffers
    named_module_buffers no_sync parameters_to_ignore process_group reducer register_comm_hook
    require_backward_grad_sync require_forward_param_sync static_graph to_kwargs
    use_side_stream_for_tensor_copies will_sync_module_buffers"""
)
