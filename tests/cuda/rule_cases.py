"""A few lines of torch for each kernel rule. Each takes the device, so that the same lines run on meta and on CUDA."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from bitsandbytes import functional as bnb
from bitsandbytes import matmul_4bit
from bitsandbytes import optim as bnb_optim
from footprint import backward
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

aten = torch.ops.aten
USUAL_CARD = "a100-80"
CARDS = ("t4", "a100-80", "rtx-4090", "h100", "rtx-5090")
"""sm_75, sm_80, sm_89, sm_90 and sm_120."""
FROM_AMPERE = CARDS[1:]
HALF, BF16, FLOAT = torch.half, torch.bfloat16, torch.float


class Case(NamedTuple):
    name: str
    lines: Callable[[str], object]
    rules: tuple[str, ...]
    """Without any one of these, the trace of the lines is no longer what the null GPU shows."""
    notes: tuple[str, ...]
    """Rules that allocate as the meta kernel does. Without one, the trace's account of the work changes."""
    cards: tuple[str, ...]
    within: float
    """For each large allocation. It is exact unless a library sizes a buffer by tuning tables of its own."""


CASES: list[Case] = []


def case(*rules, notes=(), cards=(USUAL_CARD,), within=0.0, name=None, **arguments):
    def add(lines):
        label = "-".join([lines.__name__, *([name] if name else [f"{key}={it}" for key, it in arguments.items()])])
        CASES.append(Case(label.replace("torch.", ""), partial(lines, **arguments), rules, notes, cards, within))
        return lines

    return add


def empty(device, *shape, dtype=HALF, grad=False):
    return torch.empty(shape, dtype=dtype, device=device, requires_grad=grad)


def ids(device, count, below):
    return (torch.arange(count) % below).to(device)


# Matrices


@case(cards=CARDS)
def a_blas_workspace_for_each_thread(device):
    backward(empty(device, 1024, 1024, grad=True) @ empty(device, 1024, 1024))


@case(cards=CARDS)
def a_linear_layer_with_a_bias(device):
    backward(nn.functional.linear(empty(device, 512, 2048, grad=True), empty(device, 4096, 2048), empty(device, 4096)))


@case("aten.mm", op="mm")
@case("aten.addmm", op="addmm")
@case("aten.bmm", op="bmm")
@case("aten.baddbmm", op="baddbmm")
def a_matrix_with_gaps(device, op):
    batch = [2] if op.startswith("b") else []
    left, right = empty(device, *batch, 1024, 4096)[..., ::2], empty(device, *batch, 2048, 1024)
    added = [empty(device, *batch, 1024, 1024)] if "add" in op else []
    getattr(torch, op)(*added, left, right)


@case("aten._grouped_mm", cards=CARDS, dtype=HALF)
@case(cards=FROM_AMPERE, dtype=BF16)
def a_matmul_for_each_expert(device, dtype):
    rows, experts = (
        empty(device, 2048, 1024, dtype=dtype, grad=True),
        empty(device, 4, 1024, 2048, dtype=dtype, grad=True),
    )
    ends = torch.tensor([512, 1024, 1536, 2048], dtype=torch.int32, device=device)
    backward(torch._grouped_mm(rows, experts, offs=ends))


# Rows and reductions


@case("softmax.int", "aten._softmax_backward_data", op="softmax", dtype=HALF)
@case("log_softmax.int", op="log_softmax", dtype=HALF)
@case(op="softmax", dtype=BF16)
@case(op="log_softmax", dtype=BF16)
def rows_into_fp32(device, op, dtype):
    backward(getattr(torch, op)(empty(device, 2048, 1024, dtype=dtype, grad=True), -1, FLOAT))


@case("aten._softmax", op="softmax")
@case("aten._log_softmax", op="log_softmax")
def strided_rows(device, op):
    getattr(torch, op)(empty(device, 2048, 1024).t(), -1)


@case("aten._log_softmax_backward_data")
def a_strided_gradient(device):
    aten._log_softmax_backward_data(empty(device, 1024, 2048).t(), empty(device, 2048, 1024), -1, HALF)


@case("aten.native_layer_norm")
def a_strided_layer_norm(device):
    nn.functional.layer_norm(empty(device, 2048, 1024).t(), [2048])


@case("aten._safe_softmax")
def a_softmax_that_allows_masked_rows(device):
    aten._safe_softmax(empty(device, 2048, 1024, dtype=FLOAT), -1)


@case("aten.sum", cards=CARDS, shape=(2, 8192, 4096), dims=(0, 1))
@case(shape=(2, 1024, 1024), dims=(0, 1))
@case(shape=(2, 256, 4096), dims=(0, 1))
@case(shape=(1 << 17, 4096), dims=(0,))
@case(shape=(1 << 19, 4096), dims=(0,))
@case(shape=(4096, 16, 64), dims=(0, 1))
@case(shape=(8192, 1022), dims=(0,))
@case(shape=(4, 8192, 512), dims=(1,))
@case(shape=(4096, 4096), dims=(1,))
@case("aten.mean", shape=(8192, 1024), dims=(0,), op="mean")
def a_reduction(device, shape, dims, op="sum"):
    getattr(torch, op)(empty(device, *shape), dims)


@case("dropout", "aten.native_dropout")
def dropout(device):
    backward(nn.functional.dropout(empty(device, 2048, 2048, grad=True), 0.1))


@case(tokens=2048, words=4096)
@case("aten.embedding_dense_backward", tokens=8192, words=4096)
@case(tokens=8192, words=32000)
def an_embedding(device, tokens, words):
    backward(nn.functional.embedding(ids(device, tokens, words), empty(device, words, 1024, grad=True)))


@case("aten.sort", shape=(1 << 20,), within=0.05)
@case(shape=(1024, 1024))
@case(shape=(8, 1 << 17), within=0.05)
def a_sort(device, shape):
    empty(device, *shape, dtype=FLOAT).sort()


@case("aten.masked_scatter", "aten.masked_scatter_backward")
def image_features_among_tokens(device):
    tokens, features = empty(device, 2, 1024, 1024), empty(device, 1024, 1024, grad=True)
    is_image = ids(device, 2048, 2).bool().view(2, 1024, 1)
    backward(tokens.masked_scatter(is_image, features))


@case()
def a_histogram_of_integers(device):
    return ids(device, 4096, 8).int().histc(8, 0, 7).shape


# Attention


def attention_inputs(device, dtype=HALF, heads=8, kv_heads=8, length=2048, size=64, value_size=None, **settings):
    """Laid out as a projection leaves them, with the heads innermost, unless `heads_first`."""
    grad = settings.get("grad", True)

    def projected(count, tokens, width):
        if settings.get("heads_first"):
            return empty(device, 2, count, tokens, width, dtype=dtype, grad=grad)
        return empty(device, 2, tokens, count, width, dtype=dtype, grad=grad).transpose(1, 2)

    queries = settings.get("queries", length)
    inputs = projected(heads, queries, size), projected(kv_heads, length, size)
    inputs += (projected(kv_heads, length, value_size or size),)
    mask = None
    if kind := settings.get("mask"):
        mask_dtype = torch.bool if kind == "bool" else dtype
        mask = empty(device, 2, 1, queries, length, dtype=mask_dtype, grad=kind == "learned")
    return inputs, {
        "attn_mask": mask,
        "dropout_p": settings.get("dropout", 0.0),
        "enable_gqa": heads != kv_heads,
        "is_causal": mask is None and queries == length,
    }


@case("scaled_dot_product_attention", cards=CARDS)
@case(cards=CARDS, heads_first=True)
@case(cards=CARDS, kv_heads=2)
@case(cards=CARDS, kv_heads=1, heads=16)
@case(cards=CARDS, dtype=BF16, size=128)
@case(cards=CARDS, dtype=FLOAT)
@case(cards=CARDS, dtype=FLOAT, kv_heads=2, size=128)
@case(cards=CARDS, size=96)
@case(cards=CARDS, size=256)
@case(cards=CARDS, size=512)
@case(cards=CARDS, size=100)
@case(cards=CARDS, size=192, value_size=128)
@case(cards=CARDS, mask="bool")
@case(cards=CARDS, mask="bool", size=96)
@case(cards=CARDS, mask="bool", size=96, dropout=0.1)
@case(cards=CARDS, mask="bool", size=128)
@case(cards=CARDS, mask="bool", size=256)
@case(cards=CARDS, mask="bool", length=2045)
@case(cards=CARDS, mask="learned")
@case(cards=CARDS, dropout=0.1)
@case(cards=CARDS, grad=False)
@case(cards=CARDS, grad=False, queries=1, length=8192, kv_heads=2, size=128)
@case(cards=CARDS, backend="MATH", length=1024)
@case(cards=CARDS, backend="EFFICIENT_ATTENTION", heads_first=True)
@case(cards=FROM_AMPERE, backend="FLASH_ATTENTION", kv_heads=2)
def attention(device, backend=None, **settings):
    inputs, options = attention_inputs(device, **settings)
    with sdpa_kernel(getattr(SDPBackend, backend)) if backend else nullcontext():
        output = nn.functional.scaled_dot_product_attention(*inputs, **options)
    strides = output.stride()[:-1] if output.shape[2] > 1 else None  # They decide whether the model copies it.
    if output.requires_grad:
        backward(output.transpose(1, 2))
    return strides


# cuDNN


@case("aten.convolution", "aten.convolution_backward")
def a_depthwise_convolution(device):
    signal = empty(device, 2, 2048, 1024, grad=True).transpose(1, 2)
    backward(nn.functional.conv1d(signal, empty(device, 1024, 1, 4, grad=True), padding=3, groups=1024).transpose(1, 2))


@case()
def a_convolution(device):
    images = empty(device, 8, 3, 448, 448)
    weight, bias = empty(device, 1024, 3, 14, 14, grad=True), empty(device, 1024, grad=True)
    backward(nn.functional.conv2d(images, weight, bias, stride=14).flatten(2).mT)


@case("lstm.input", kind="LSTM")
@case("gru.input", kind="GRU")
@case("rnn_tanh.input", kind="RNN")
@case("rnn_relu.input", kind="RNN", nonlinearity="relu")
def a_recurrent_layer(device, kind, **settings):
    """The order and the results are torch's. The null GPU only assumes cuDNN's reserve, as the rule does."""
    layer = getattr(nn, kind)(64, 64, device=device, **settings)
    backward(layer(empty(device, 512, 64, 64, dtype=FLOAT, grad=True))[0])


# Optimizers


def trained(device, dtype=FLOAT):
    parameters = [nn.Parameter(empty(device, rows, 1024, dtype=dtype)) for rows in (1024, 2048, 4096)]
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)
    return parameters


@case(notes=("aten._foreach",), kind="AdamW")
@case(notes=("aten._fused_adamw_",), kind="AdamW", fused=True)
@case(notes=("aten._fused_adam_",), kind="Adam", fused=True)
@case(notes=("aten._fused_sgd_",), kind="SGD", fused=True)
@case(kind="SGD", momentum=0.9)
def an_optimizer(device, kind, **settings):
    getattr(torch.optim, kind)(trained(device), **settings).step()


@case(notes=("aten.stack",))
def clipping(device):
    nn.utils.clip_grad_norm_(trained(device), 1.0)


@case(notes=("aten.cat",))
def joining(device):
    torch.cat(trained(device))


@case("aten._amp_foreach_non_finite_check_and_unscale_")
def a_gradient_scaler(device):
    parameters, scaler = trained(device), torch.amp.GradScaler(device)
    scaler.scale(torch.ones((), device=device))
    scaler.step(torch.optim.SGD(parameters))
    scaler.update()
    return scaler.get_scale()


# bitsandbytes


@case(notes=("bitsandbytes.optimizer_update_32bit",), kind="AdamW32bit")
@case(notes=("bitsandbytes.optimizer_update_8bit_blockwise",), kind="AdamW8bit")
@case(kind="PagedAdamW8bit")
def a_bitsandbytes_optimizer(device, kind):
    getattr(bnb_optim, kind)(trained(device)).step()


@case("bitsandbytes.quantize_4bit", nested=False)
@case(nested=True)
def quantizing(device, nested):
    bnb.quantize_4bit(empty(device, 16384, 8192), quant_type="nf4", compress_statistics=nested)


@case("bitsandbytes.quantize_blockwise")
def quantizing_in_8_bits(device):
    bnb.quantize_blockwise(empty(device, 1 << 27), blocksize=256)


@case("bitsandbytes.gemm_4bit", cards=CARDS, rows=2048, nested=False)
@case(cards=CARDS, rows=2048, nested=True)
@case(cards=CARDS, rows=4, nested=True)
def a_4_bit_matmul(device, rows, nested):
    packed, state = bnb.quantize_4bit(empty(device, 8192, 4096), quant_type="nf4", compress_statistics=nested)
    backward(matmul_4bit(empty(device, rows, 4096, grad=True), packed.t(), state))


@case("bitsandbytes.int8_vectorwise_quant", threshold=6.0)
@case(threshold=0.0)
def quantizing_rows(device, threshold):
    bnb.int8_vectorwise_quant(empty(device, 2048, 4096), threshold)


@case("bitsandbytes.int8_scaled_mm", dtype=HALF)
@case(dtype=BF16)
def an_int8_matmul(device, dtype):
    rows, weight = (empty(device, count, 4096, dtype=torch.int8) for count in (2048, 1024))
    scales = [empty(device, len(it), dtype=FLOAT) for it in (rows, weight)]
    torch.ops.bitsandbytes.int8_scaled_mm(rows, weight, *scales, dtype=dtype)


@case("bitsandbytes.int8_mixed_scaled_mm")
def an_int8_matmul_with_outliers(device):
    rows, weight = (empty(device, count, 8192, dtype=torch.int8) for count in (8192, 4096))
    scales = [empty(device, len(it), dtype=FLOAT) for it in (rows, weight)]
    torch.ops.bitsandbytes.int8_mixed_scaled_mm(empty(device, 8192, 8192), rows, weight, *scales, ids(device, 82, 82))


# Collectives


@case(notes=("c10d",))
def collectives(device):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake" if device == "meta" else "nccl", store=FakeStore(), rank=0, world_size=1)
    try:
        shard, whole = empty(device, 1 << 20), empty(device, 1 << 20)
        dist.all_gather_into_tensor(whole, shard)
        dist.reduce_scatter_tensor(shard, whole)
        dist.all_reduce(whole)
    finally:
        dist.destroy_process_group()


@case(notes=("aten._chunk_cat",), name="aten", op=torch._chunk_cat)
@case(notes=("fsdp.chunk_cat",), name="fsdp", op=torch.ops.fsdp.chunk_cat)
def packing_gradients(device, op):
    op([empty(device, 1024, 1024), empty(device, 2048, 1024)], 0, 4, out=empty(device, 4, 768 * 1024))


@case(notes=("aten.split_with_sizes_copy",), name="aten", op=torch.split_with_sizes_copy)
@case(notes=("fsdp.split_with_sizes_copy",), name="fsdp", op=torch.ops.fsdp.split_with_sizes_copy)
def unpacking_parameters(device, op):
    sizes = [1 << 18, 1 << 19]
    op(empty(device, 4, sum(sizes)), sizes, dim=1, out=[empty(device, 4, size) for size in sizes])


@case(notes=("fsdp.all_gather_copy_in",))
def filling_a_rank_of_the_gathered_buffer(device):
    sizes = [1 << 20, 1 << 21]
    shards, gathered = [empty(device, size) for size in sizes], empty(device, 4 * sum(sizes))
    return torch.ops.fsdp.all_gather_copy_in(shards, gathered, sizes, sum(sizes), 1)[0].storage_offset()


@case("aten.record_stream")
def sharing_a_tensor_with_a_stream(device):
    empty(device, 1 << 20).record_stream(torch.Stream("cpu" if device == "meta" else device))


# Reads of data


@case("aten._local_scalar_dense")
def an_item(device):
    return ids(device, 100, 7).sum().item()


@case("aten.equal", op="equal")
@case("aten.allclose", op="allclose")
def a_comparison(device, op):
    return [getattr(torch, op)(ids(device, 100, 7), ids(device, 100, below)) for below in (7, 8)]


@case("isfinite")
def a_finite_loss(device):
    return bool(torch.isfinite(empty(device, 1 << 22).sum()))


@case("aten.all")
def finite_gradients(device):
    return bool(torch.isfinite(empty(device, 1 << 22)).all())


@case("aten._to_copy")
def a_list(device):
    return ids(device, 10, 7).tolist()


@case("aten.copy_")
def a_copy_to_the_host(device):
    return torch.zeros(10, dtype=torch.long).copy_(ids(device, 10, 7)).tolist()


@case("aten.nonzero")
def positions(device):
    return ids(device, 1 << 18, 4).nonzero().shape


@case("aten.index")
def rows_by_a_mask(device):
    rows = empty(device, 4096, 1024, grad=True)[ids(device, 4096, 4) > 0]
    backward(rows)
    return rows.shape


@case("aten.masked_select")
def elements_by_a_mask(device):
    return empty(device, 1 << 18, dtype=torch.double).masked_select(ids(device, 1 << 18, 4) > 0).shape


@case("aten._unique2", op="unique")
@case("aten.unique_consecutive", op="unique_consecutive")
@case("aten.unique_dim", op="unique", dim=0)
@case("aten.bincount", op="bincount")
@case("aten.repeat_interleave", op="repeat_interleave")
def a_result_sized_by_values(device, op, **settings):
    return getattr(torch, op)(ids(device, 100, 7), **settings).tolist()


@case("aten.topk")
def a_router(device):
    chosen = empty(device, 1 << 16, 8, dtype=FLOAT).topk(2).indices
    return [int((chosen == expert).sum()) for expert in range(8)]
