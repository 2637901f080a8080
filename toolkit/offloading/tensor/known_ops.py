"""How each op uses its operands, which decides whether an offloaded one is uploaded or read in place."""

import functools
import re

import torch

from fxpasses.analysis.dialect.experts import GROUPED_OPS
from fxpasses.analysis.dialect.weights import ONCE, PART, REPEATED, UNKNOWN
from fxpasses.analysis.torch_internals import OpOverload

# Gets no values from its operands.
NOTHING = "nothing"


def _any_of(names: str) -> re.Pattern[str]:
    return re.compile("|".join(names.split()))


_REPEATED = _any_of(
    r"""
    aten::(mm|bmm|mv|linear|(addmm|baddbmm|addbmm|addmv|addr)_?|_addmm_activation|_trilinear)
    aten::(_int_mm|_scaled_mm(_v2)?|_scaled_addmm_?|_(scaled_)?grouped_mm(_v2)?|_foreach_mm|_mixed_dtypes_linear)
    aten::(_weight_int[48]pack_mm.*|_cslt_sparse_mm|_sparse_semi_structured_(mm|addmm|linear)|_sparse_addmm)
    aten::(_?convolution(_backward)?|(cudnn|miopen)_convolution.*|conv_tbc|_?slow_conv.*|_?conv_depthwise.d)
    aten::(_cudnn_rnn(_backward)?|miopen_rnn(_backward)?|_thnn_fused_(lstm|gru)_cell)
    aten::(_native_multi_head_attention|_transformer_encoder_layer_fwd|_transform_bias_rescale_qkv)
    aten::(_scaled_dot_product_.*|_(flash|efficient|cudnn)_attention_(forward|backward))
    aten::((native_(layer|group)_norm|_fused_rms_norm|_prelu_kernel|_weight_norm_interface)(_backward)?)
    aten::(_cdist_(forward|backward)|_euclidean_dist|linalg_solve_triangular|triangular_solve|repeat)
    aten::(_?upsample_.*|grid_sampler_[23]d(_backward)?)
    flash_attn(_3)?::_flash_attn(_varlen)?_forward
    torchvision::(deform_conv2d|_deform_conv2d_backward)
    transformers::grouped_mm_fallback(_backward)? peft::paca_linear_(forward|backward)
    torchao::((emulated_)?blockwise_scaled_(grouped_)?mm|mx_fp8_bf16|rowwise_scaled_linear_.*)
    torchao::(swizzle_(scaled_)?mm|qscaled_dot_product) ao::blockwise_fp8_gemm
    bitsandbytes::(gem[mv]_4bit|(de)?quantize_(4bit|blockwise)|int8_\w+)
    blocksparse::(int_)?addmm float8_sparse::fp8_sparse_mm
    """
)
_ONCE = _any_of(r"aten::(_to_copy|clone|v?dot|linalg_vector_norm|_foreach_(norm|max)|_softmax|_log_softmax)")
# Gathers, and copies, which would gain nothing from another copy in front of them.
_PART = _any_of(
    r"""
    aten::(embedding|_embedding_bag.*|index|_unsafe_index|index_select|gather|take|masked_select)
    aten::(cat|stack|copy_?|_foreach_copy_?|_local_scalar_dense|equal|_foreach_.*|_amp_foreach_.*)
    aten::_fused_(adam|adamw|sgd|adagrad)_
    """
)
_NOTHING = _any_of(
    r"""
    aten::((empty|zeros|ones|full|rand|randn|randint)_like|new_(empty|empty_strided|zeros|ones|full))
    aten::(is_same_size|is_set_to|is_pinned|record_stream|_has_same_storage_numel|_assert_tensor_metadata)
    aten::(_new_zeros_with_same_feature_meta|_has_compatible_shallow_copy_type|sym_.*) prim::(device|layout)
    """
)
_COPIES = _any_of(r"aten::(_to_copy|clone|\w+_like|_foreach_\w+)")
_OVER_LISTS = _any_of(r"aten::(_foreach_.*|_amp_foreach_.*|_fused_(adam|adamw|sgd|adagrad)_)")
# The schemas of these do not tell the whole truth.
_VIEWS = _any_of(r"aten::(_unsafe_view|unsafe_split|unsafe_split_with_sizes)")
_COPIES_TO_RESHAPE = _any_of(r"aten::(_cudnn_rnn_flatten_weight|_?resize_.*)")
_NO_RESTRIDING = _any_of(r"aten::(diagonal|unfold|view_as_(real|complex))")
_KEEPS_OR_WRITES = _any_of(r"aten::(.*batch_norm.*|_sparse_\w+_tensor.*|_nested_.*|rrelu_with_noise.*)")
# Namespaces: the unknown ops of ATen are those above, and collectives go on after they return.
_HOLDS_OPERANDS = _any_of(r"^aten$ c10d symm_mem")


class OpFacts:
    """What is known of one overload."""

    def __init__(self, op: OpOverload) -> None:
        name, tags = op._schema.name, set(op.tags)
        self.name = name.removeprefix("aten::")
        self.is_pointwise = torch.Tag.pointwise in tags and op.namespace == "aten"
        self.reshapes = (
            torch.Tag.inplace_view in tags or name == "aten::set_" or bool(_COPIES_TO_RESHAPE.fullmatch(name))
        )
        self.is_view = not self.reshapes and (op.is_view or bool(_VIEWS.fullmatch(name)))
        # Of one that reshapes: whether it reads the old memory.
        self.copies_to_reshape = bool(_COPIES_TO_RESHAPE.fullmatch(name))
        # Of a view: whether Inductor needs no kernel for it.
        self.only_restrides = not _NO_RESTRIDING.fullmatch(name)
        self.may_choose_rows = name in (
            *GROUPED_OPS,
            "aten::index",
            "aten::index_select",
            "aten::embedding",
        )
        # Its results are as large as its operands, and a program may keep one for every weight.
        self.makes_copies = bool(_COPIES.fullmatch(name))
        # Modules that compute their weight for each call keep the result, as pruned ones do.
        self.may_make_a_weight = self.is_pointwise or name == "aten::_weight_norm_interface"
        has_scalars_in_a_tensor = op._overloadname == "Tensor" and "addc" in name
        self.is_over_lists = bool(_OVER_LISTS.fullmatch(name)) and not has_scalars_in_a_tensor
        is_once = self.is_pointwise or (torch.Tag.reduction in tags and op.namespace == "aten")
        accesses = ((_NOTHING, NOTHING), (_REPEATED, REPEATED), (_ONCE, ONCE), (_PART, PART))
        listed = next((access for names, access in accesses if names.fullmatch(name)), None)
        self.is_listed = is_once or listed is not None
        is_trusted = op.namespace == "aten" and not _KEEPS_OR_WRITES.fullmatch(name)
        # Batch norm writes only vectors. Its input is a weight where convolutions are standardized.
        self.only_reads_matrices = op.namespace == "aten" and "batch_norm" in name
        self.access = listed or (ONCE if is_once else PART if is_trusted else UNKNOWN)
        # Its schema may not tell of a write to a matrix.
        self.may_write_in_secret = self.access == UNKNOWN and not (
            self.may_choose_rows or self.only_reads_matrices
        )
        # Of an unknown one: whether it may hold an operand after its call. None until a call has shown that.
        self.keeps_operands = True if _HOLDS_OPERANDS.search(op.namespace) else None
        self.could_keep_operands = True

    def access_for(self, operands: list[torch.Tensor]) -> str:
        """A pointwise op reads an operand many times if it broadcasts it."""
        if self.is_pointwise:
            # By their text, since symbolic sizes have no hash, and comparing them would add guards.
            shapes = {str(operand.shape) for operand in operands if operand.dim()}
            return REPEATED if len(shapes) > 1 else ONCE
        return self.access


@functools.cache
def facts_of_a_kernel(name: str) -> OpFacts:
    """A Triton kernel is an unknown op that has no way to keep a tensor."""
    facts = OpFacts(torch.ops.aten.rrelu_with_noise.default)  # as one of torch's that writes in secret
    facts.name, facts.keeps_operands, facts.could_keep_operands = f"the Triton kernel {name}", False, False
    return facts
