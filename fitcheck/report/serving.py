"""What serving takes."""

from rich.console import Group, RenderableType
from rich.text import Text

from fitcheck.report.text import VERDICT_STYLES, card_line, mib, notes, table
from fitcheck.spec.estimate import Verdict
from fitcheck.spec.serving import ServingEstimate

_STARTS = {
    Verdict.FITS: "the server starts",
    Verdict.TIGHT: "the server may or may not start",
    Verdict.OOM: "the server will not start",
}


def show(answer: ServingEstimate) -> RenderableType:
    figures, job = answer.predicted, answer.job
    if job.runtime == "vllm":
        headline = f"{_STARTS[answer.verdict]} at --max-model-len {job.max_model_len:,}"
        serves = [
            (
                f"{figures.kv_cache_tokens:,} tokens of cache: "
                f"{figures.max_concurrency:,.1f} requests of full length at once"
            )
        ]
        if answer.verdict is not Verdict.FITS:
            longest = figures.longest_model_len
            serves.append(
                f"it starts at --max-model-len {longest}"
                if longest
                else "no length is short enough: use more cards, or quantize"
            )
        cards = f", tensor parallel {job.tensor_parallel_size}, pipeline parallel {job.pipeline_parallel_size}"
    else:
        headline = (
            f"needs {mib(figures.total_mib)} of {answer.gpu.capacity_mib:,} MiB for batch {job.batch_size:,} × "
            f"{job.seq_len:,}"
        )
        serves, cards = [f"up to {figures.max_concurrency:,.0f} sequences of {job.seq_len:,} tokens at once"], ""
    if ceiling := figures.decode_ceiling_tokens_per_second:
        serves.append(f"decode ceiling, from memory bandwidth: {ceiling:,.0f} tokens/s at batch {job.batch_size:,}")
    parts = {
        "weights": figures.weight_mib,
        "activations": figures.activation_mib,
        "KV cache": figures.kv_cache_mib,
        "overhead": figures.overhead_mib,
    }
    return Group(
        Text.assemble((answer.verdict.words, VERDICT_STYLES[answer.verdict]), "  ", (headline, "bold")),
        notes("model  ", [f"{answer.model_id} ({answer.model_origin})"]),
        notes("GPU    ", [card_line(answer.gpu) + cards]),
        notes("serves ", serves),
        notes("warning", answer.warnings, "yellow"),
        "",
        table(["on each GPU", ">MiB"], [(name, mib(size)) for name, size in parts.items()]),
        "",
        notes("assumed", answer.assumptions),
    )
