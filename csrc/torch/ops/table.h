// What ATen's operators do that their schemas and tags leave unsaid.
//
// `facts.cpp` reads this table, and so does `torch_memkit/_operators.py`, as text, since some tools need no compiler.
// A word that ends in a colon names a fact, and the words after it are the operators of which that is true:
//
//   add           every overload         add+   with its in-place form, add_
//   div.Scalar    one overload           add*   every name that starts so
//   arange.       the overload that has no name
#pragma once

namespace memkit::ops {

inline constexpr const char* kOperatorTable = R"table(
# --- What it reads and writes.

# Its result is uninitialized, and often filled by a kernel that the dispatcher never sees.
leaves_uninitialized: empty* new_empty*
# Of its argument it reads the shape alone.
reads_only_shapes:
  empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_empty_strided new_zeros new_ones new_full
# It writes its target without reading it.
overwrites:
  fill_ zero_ copy_ _foreach_zero_ uniform_ normal_ random_ bernoulli_ exponential_ cauchy_ log_normal_ geometric_
# In training it writes `running_mean` and `running_var`, or `dropout_state`, without saying so.
updates_state:
  batch_norm instance_norm _batch_norm_impl_index native_batch_norm cudnn_batch_norm miopen_batch_norm
  batch_norm_gather_stats* batch_norm_update_stats _cudnn_rnn miopen_rnn
# Its result shares memory with its input, or does at times, without saying so.
returns_alias: _unsafe_view dequantize lift set+ unsafe_split unsafe_split_with_sizes
# It touches no bytes.
handles_metadata:
  alias detach+ view _unsafe_view _reshape_alias as_strided+ expand permute t+ transpose+ select slice squeeze+
  unsqueeze+ split split_with_sizes unsafe_split unsafe_split_with_sizes unbind diagonal unfold view_as_real
  view_as_complex lift_fresh is_same_size is_set_to
# It reads nothing outside its arguments' own elements, and writes nothing.
reads_only_elements:
  _local_scalar_dense equal any all sum mean std var max min amax amin aminmax argmax argmin linalg_vector_norm
  mm mv addmm dot

# --- Whether a second run gives the same bits.

# It depends on more than its arguments and a generator.
has_outside_state: _cudnn_rnn* miopen_rnn* _cudnn_init_dropout_state from_file
# Where indices repeat, threads race. On the CPU too.
races_on_indices: index_put+ _index_put_impl+ _unsafe_index_put put+ index_copy+ max_unpool*
# On an accelerator many kernels add, or settle ties, in the order in which their threads happen to finish, and torch's
# own list of those is not complete: it lacks `topk`. So there, only pointwise operators and the following run again.
# A name with "backward" in it never counts.
repeats_on_accelerator:
  empty* new_empty* zeros* ones* full* new_zeros new_ones new_full arange linspace logspace eye scalar_tensor
  rand rand_like randn randn_like randint randint_like normal+ uniform_ random_ bernoulli+ exponential_ native_dropout
  fill+ zero_ copy+ clone _to_copy lift_fresh_copy _unsafe_view unsafe_split* cat stack repeat flip roll tril+ triu+
  diag_embed pixel_shuffle pixel_unshuffle channel_shuffle constant_pad_nd reflection_pad* replication_pad* im2col col2im
  slice_scatter select_scatter embedding index _unsafe_index index_select gather take index_fill+ masked_fill+
  masked_scatter+ masked_select nonzero repeat_interleave searchsorted bucketize isin sort where
  sum nansum mean prod var var_mean std std_mean max min amax amin aminmax argmax argmin all any count_nonzero
  logsumexp norm linalg_vector_norm _softmax _log_softmax _safe_softmax _masked_softmax
  native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit* _batch_norm_* cudnn_batch_norm
  miopen_batch_norm _fused_rms_norm _weight_norm_interface
  mm addmm+ _addmm_activation bmm baddbmm+ addbmm+ mv addmv+ dot vdot addr+ _scaled_mm* _grouped_mm _int_mm _trilinear
  linalg_qr geqrf linalg_householder_product
  _cdist_forward _euclidean_dist linalg_cross _fft_r2c _fft_c2r _fft_c2c
  _scaled_dot_product_* _flash_attention_forward _efficient_attention_forward _cudnn_attention_forward
  convolution _convolution cudnn_convolution miopen_convolution _conv_depthwise2d conv_depthwise3d
  max_pool* avg_pool* adaptive_max_pool* _adaptive_avg_pool* upsample_* _upsample_* grid_sampler_* cudnn_grid_sampler
  affine_grid_generator _thnn_fused_lstm_cell _thnn_fused_gru_cell
  gelu+ glu elu+ celu+ leaky_relu+ _prelu_kernel hardtanh+ hardsigmoid+ hardswish+ hardshrink softshrink softplus mish+
  silu+ threshold+ log_sigmoid_forward rsub floor_divide+ complex polar
  mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits
# It repeats there only for integers.
scans: cumsum+ cumprod+
# cuDNN chooses its algorithm.
convolves: convolution _convolution cudnn_convolution* miopen_convolution*
# cuBLAS runs it, and takes a workspace.
multiplies_matrices: mm addmm+ _addmm_activation bmm baddbmm+ addbmm+ mv addmv+ dot vdot _scaled_mm* _grouped_mm _int_mm

# --- Whether it can run in pieces.

# It takes lists of tensors, and handles each place in them by itself.
takes_lists:
  _foreach_* _fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_ _amp_foreach_non_finite_check_and_unscale_
# Of those, it is not pointwise.
reduces_lists: _foreach_norm _foreach_max _foreach_powsum _foreach_mm _amp_foreach_non_finite_check_and_unscale_
# Pointwise without the tag, or with it, and each element has the same bits wherever a piece begins.
rounds_anywhere:
  zeros_like ones_like full_like empty_like clone zero_ fill_.Scalar copy_ mul+ neg+
  _foreach_zero_ _foreach_copy_ _foreach_mul+ _foreach_neg+
# Pointwise beside those of `arithmetic` and `pointwise`, with the CPU's usual loop.
loops_plainly: silu+ silu_backward sigmoid_backward tanh_backward threshold_backward leaky_relu+ leaky_relu_backward
# Pointwise, and within one type it changes no bit of an element.
moves_elements: clone _to_copy copy_. fill_ zero_ where.self masked_fill.Scalar masked_fill_.Scalar
# A reduction whose result is one of its elements, or that one's index.
picks_an_element: argmax. argmin. max.dim min.dim amax. amin.
# Its result is a sum of its elements, or a multiple of that.
adds_plainly: sum.dim_IntList mean.dim cumsum.

# --- Its rule in `torch/split`. What torch tags as pointwise has that rule.

splits_as_pointwise:
  gelu+ gelu_backward elu+ elu_backward hardswish+ hardswish_backward softplus softplus_backward mish+ mish_backward
  mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward
  binary_cross_entropy_with_logits
splits_as_concatenation: cat.
splits_as_padding: constant_pad_nd.
splits_as_slice_gradient: slice_backward. select_backward.
splits_as_gathering: gather. gather_backward.
splits_as_softmax: _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data
splits_as_embedding: embedding.
splits_as_embedding_gradient: embedding_dense_backward.
splits_as_reduction:
  sum.dim_IntList mean.dim logsumexp. amax. amin. argmax. argmin. max.dim min.dim any.dim all.dim var.correction
  std.correction var_mean.correction linalg_vector_norm. cumsum.
splits_as_row_norm: native_layer_norm. _fused_rms_norm.
splits_as_row_norm_gradients: native_layer_norm_backward. _fused_rms_norm_backward.
splits_as_group_norm: native_group_norm. native_group_norm_backward.
splits_as_batch_norm: native_batch_norm. native_batch_norm_backward.
splits_as_picked_loss_gradient: nll_loss_backward. nll_loss2d_backward.
splits_as_product: mm. addmm. addmm_. bmm. baddbmm. baddbmm_.
splits_as_attention:
  _scaled_dot_product_flash_attention_for_cpu. _scaled_dot_product_flash_attention_for_cpu_backward.
  _scaled_dot_product_flash_attention. _scaled_dot_product_flash_attention_backward.
  _scaled_dot_product_efficient_attention. _scaled_dot_product_efficient_attention_backward.
  _scaled_dot_product_cudnn_attention. _scaled_dot_product_cudnn_attention_backward.
splits_as_convolution: convolution.
splits_as_convolution_gradients: convolution_backward.
splits_by_planes:
  max_pool2d_with_indices* max_pool3d_with_indices* avg_pool2d* avg_pool3d* adaptive_max_pool2d* adaptive_max_pool3d*
  _adaptive_avg_pool* upsample_* _upsample_* reflection_pad* replication_pad*

# --- How it makes its values.

allocates: empty.memory_format empty_strided
# It allocates, then calls other operators to fill that.
allocates_and_fills:
  zeros ones full rand randn randint normal.float_float empty_permuted empty_like zeros_like ones_like full_like
  rand_like randn_like randint_like new_empty new_empty_strided new_zeros new_ones new_full
# A factory whose size follows from its arguments.
makes_sequence: arange. arange.start arange.start_step linspace. logspace. eye. eye.m
# It allocates, then calls `copy_`.
allocates_and_copies: clone _to_copy
fills_with_constant: fill_ zero_
# It draws a fixed count of random numbers for each element, in order.
draws_in_order: uniform_ normal_
# It fills its target with random numbers, and the count of draws is not known ahead.
draws_in_any_way: random_ bernoulli_.float exponential_ cauchy_ log_normal_ geometric_
# Pointwise, and rounded the same in vector and in scalar code.
arithmetic: add+ sub+ mul+ div.Tensor div_.Tensor div.Scalar div_.Scalar neg+
# Pointwise, with errors that depend on dtypes, shapes and scalars, and never on the elements.
pointwise:
  rsub abs+ sign+ sqrt+ rsqrt+ reciprocal+ pow+ exp+ exp2+ expm1+ log+ log2+ log10+ log1p+ sin+ cos+ tan+ tanh+
  sigmoid+ erf+ erfinv+ floor+ ceil+ round+ trunc+ relu+ clamp+ clamp_min+ clamp_max+ maximum minimum lerp+
  addcmul+ addcdiv+ eq ne lt le gt ge logical_not logical_and logical_or bitwise_not+ bitwise_and+ bitwise_or+
  where.self masked_fill.Scalar masked_fill_.Scalar
# Any other that initializers use, and that reads only its arguments' own elements.
rearranges:
  cat repeat flip roll tril+ triu+ index.Tensor index_select index_put_ index_fill_ constant_pad_nd
  eye.out eye.m_out linalg_qr geqrf linalg_householder_product
)table";

}  // namespace memkit::ops
