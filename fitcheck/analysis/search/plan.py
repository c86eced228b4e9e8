"""Searches settings, sizes and cards. Options that the user gave are never changed."""

import math
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

from fitcheck.analysis.estimate.estimator import Estimator
from fitcheck.analysis.request import Request
from fitcheck.analysis.search import sizes as search
from fitcheck.analysis.search.advice import Advisor
from fitcheck.sources.gpus import all_gpus
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.estimate import Estimate, Verdict
from fitcheck.spec.gpu import Card
from fitcheck.spec.job import MAX_GPUS
from fitcheck.spec.plan import Cell, Choice, Plan, PlanSettings

Changes = dict[str, Any]
Found = tuple[str, Changes, Estimate]
_MAP_BATCHES, _MAP_LENGTHS = (1, 2, 4, 8, 16, 32), (512, 1024, 2048, 4096, 8192)
_CARDS_LISTED, _LARGE_CARD = 3, "h100-sxm"
_IMPLIES = {
    "qlora": ("quant", "precision", "grad_checkpoint"),
    "flash_attn": ("attn_impl",),
    "no_lora": ("quant",),
    "checkpoint_layers": ("grad_checkpoint",),
}


class Planner:
    def __init__(
        self, estimator: Estimator, request: Request, settings: PlanSettings, progress: Callable[[str], None]
    ) -> None:
        if settings.price_per_hour is not None and settings.tokens is None:
            raise FitcheckError("--price-per-hour needs --tokens. Add the number of tokens to train on.")
        estimator.interpolate = False  # Every recommendation stands on a trace of its own.
        self.advisor, self.request, self.settings = Advisor(estimator, request, "trace", progress), request, settings
        self.job, self.device = request.job, estimator.device(request.job)
        self.fixed = {*request.fixed, *(name for given in request.fixed for name in _IMPLIES.get(given, ()))}
        self.notes: list[str] = []

    def plan(self) -> Plan:
        kind = self.settings.search
        found = list({"settings": self._settings, "gpu": self._cards}.get(kind, self._size)())
        # A count of checkpointed layers suits one size only.
        mapped = next((at for at, one in enumerate(found, 1) if "checkpoint_layers" not in one[1]), None)
        has_map = kind != "gpu" and (mapped or kind != "settings")
        if not found and kind != "gpu":
            self.notes.append(
                f"Nothing that was tried fits one {self.device.gpu.name}. `--search gpu` finds the cards that it takes."
            )
        return Plan(
            model_id=self.request.model.id,
            gpu=Card.of(self.device.gpu, self.device.chosen),
            search=kind,
            job=self.job,
            choices=[self._choice(*one) for one in found],
            map=self._map(found[mapped - 1][1] if mapped else {}) if has_map else [],
            map_choice=mapped if has_map else None,
            notes=self.notes,
            warnings=self.request.warnings,
        )

    def _size(self) -> Iterator[Found]:
        option = "batch_size" if self.settings.search == "batch" else "seq_len"
        if option in self.fixed:
            raise FitcheckError(
                f"--search {self.settings.search} contradicts --{option.replace('_', '-')}. Drop one of them."
            )
        ask, context = self.advisor.ask, self.request.model.context_length
        best = (
            search.largest_batch(ask, self.job)
            if option == "batch_size"
            else search.longest_sequence(ask, self.job, context)
        )
        if best:
            yield "the largest that fits", {option: getattr(best.job, option)}, best

    def _settings(self) -> list[Found]:
        """Each mix of quantization, checkpointing and loss, at its largest batch, fastest first."""
        half = self.device.gpu.half
        usual = self._free({"precision": half} if half != "bf16" == self.job.precision else {})
        self.advisor.ask(self.job.but(**usual))  # What is wrong with the job itself is the user's to hear.
        found = [one for title, weights in self._weights(usual) for one in self._with_savers(title, weights)]
        found.sort(key=lambda one: -(_tokens_per_second(one[2]) or one[2].job.batch_size))
        partial = self._fewest_checkpoints(found[0]) if found else None
        faster = partial and (_tokens_per_second(partial[2]) or 0) > (_tokens_per_second(found[0][2]) or 0)
        return found if partial is None else [partial, *found] if faster else [*found, partial]

    def _with_savers(self, title: str, weights: Changes) -> Iterator[Found]:
        """From the most savers to the fewest: what does not fit with a saver does not fit without it."""
        may_fuse = self.job.loss == "standard" and self.job.loop in ("plain", "trainer")
        savers = self._free({"grad_checkpoint": True} | ({"loss": "liger"} if may_fuse else {}))
        mixes = [set(names) for count in range(len(savers), -1, -1) for names in combinations(savers, count)]
        missed: list[set[str]] = []
        for mix in mixes:
            changes = self._free({"grad_checkpoint": False}) | {name: savers[name] for name in savers if name in mix}
            first = None if any(mix <= more for more in missed) else self.advisor.attempt(self.job, weights | changes)
            if first is None:
                continue
            efficient = weights | self._free({"sdpa_backend": "efficient"})
            if first.predicted.attention == "sdpa math" and self.advisor.attempt(self.job, efficient | changes):
                weights = efficient
            if one := self._at_largest_batch(title, weights | changes):
                yield one
            else:
                missed.append(mix)

    def _free(self, changes: Changes) -> Changes:
        return {name: value for name, value in changes.items() if name not in self.fixed}

    def _weights(self, usual: Changes) -> Iterator[tuple[str, Changes]]:
        job = self.job
        yield "full fine-tuning" if job.no_lora else "LoRA" if job.quant == "none" else "QLoRA", usual
        if job.no_lora and job.optimizer.startswith("adamw") and not {"optimizer", "optimizer_dtype"} & self.fixed:
            yield "full fine-tuning, 8-bit optimizer", usual | {"optimizer": "adam8bit"}
        if not job.no_lora and not job.four_bit and "quant" not in self.fixed and not self.request.model.quantization:
            prep = "axolotl" if any(reading.tool == "Axolotl" for reading in self.request.recipes) else "none"
            yield "QLoRA", usual | self._free({"quant": "nf4", "double_quant": True, "kbit_prep": prep})

    def _at_largest_batch(self, title: str, changes: Changes) -> Found | None:
        best = self.advisor.attempt(self.job, changes)
        if best and "batch_size" not in self.fixed:
            best = search.largest_batch(self.advisor.ask, self.job.but(**changes))
        if best is None or best.verdict is not Verdict.FITS:
            return None
        title += ", checkpointing" * best.job.grad_checkpoint + ", fused loss" * ("loss" in changes)
        return title, changes | self._free({"batch_size": best.job.batch_size}), best

    def _fewest_checkpoints(self, fastest: Found) -> Found | None:
        """A job that just misses without checkpointing need not recompute every layer."""
        title, changes, _ = fastest
        layers = self.request.model.text_config.get("num_hidden_layers")
        if not changes.get("grad_checkpoint") or not isinstance(layers, int) or self.request.recipes:
            return None
        changes = changes | self._free({"batch_size": self.job.batch_size})
        every, none = (self.advisor.ask(self.job.but(**changes | {"grad_checkpoint": on})) for on in (True, False))
        saving = none.predicted.process_high_mib - every.predicted.process_high_mib
        count = math.ceil((none.predicted.process_high_mib - none.gpu.capacity_mib) / max(saving, 1) * layers) + 1
        if none.verdict is Verdict.FITS or not 0 < count <= 0.75 * layers:
            return None
        changes |= {"checkpoint_layers": count}
        answer = self.advisor.attempt(self.job, changes)
        title = title.replace("checkpointing", f"checkpointing {count} of {layers} layers")
        return (title, changes, answer) if answer and answer.verdict is Verdict.FITS else None

    def _cards(self) -> Iterator[Found]:
        """The smallest single cards. With --gpu, or when no card is enough, the fewest cards under FSDP2."""
        need = self.advisor.ask(self.job.but(gpu=self.job.gpu or _LARGE_CARD)).predicted.peak_allocated_mib
        listed = 0
        for gpu in sorted(all_gpus().values(), key=lambda gpu: gpu.capacity_mib) if self.job.gpu is None else ():
            emulates = gpu.half != "bf16" and "bf16" in (self.job.precision, self.job.autocast)
            if listed < _CARDS_LISTED and gpu.capacity_mib > need and not (emulates or gpu.rocm):
                answer = self.advisor.attempt(self.job, {"gpu": gpu.key})
                if answer and answer.verdict is Verdict.FITS:
                    listed += 1
                    yield gpu.name, {"gpu": gpu.key}, answer
        if not listed and (fewest := self._fewest_cards(self.job.gpu or _LARGE_CARD)):
            yield fewest

    def _fewest_cards(self, gpu: str) -> Found | None:
        """Any number within one machine, whole machines beyond."""
        node = self.job.gpus_per_node
        counts = (
            [self.job.num_gpus]
            if "num_gpus" in self.fixed
            else [*range(1, node), *range(node, min(512 * node, MAX_GPUS) + 1, node)]
        )

        def trial(index: int) -> Found | None:
            count = counts[index]
            changes = {"gpu": gpu} | self._free(
                {"num_gpus": count} | ({"parallel": "fsdp2"} if count > 1 and not self.job.sharded else {})
            )
            answer = self.advisor.attempt(self.job, changes)
            return (
                (f"{count} × {answer.gpu.name}", changes, answer) if answer and answer.verdict is Verdict.FITS else None
            )

        low, high = -1, 0
        while (best := trial(high)) is None:
            if high == len(counts) - 1:
                self.notes.append(
                    "No number of cards is enough: one card's share of activations does not fit. "
                    "Add --grad-checkpoint, or lower the batch."
                )
                return None
            low, high = high, min(2 * high + 1 if high < 4 * node else len(counts), len(counts) - 1)
        while high - low > 1:
            middle = (low + high) // 2
            if found := trial(middle):
                high, best = middle, found
            else:
                low = middle
        return best

    def _map(self, changes: Changes) -> list[Cell]:
        """Only the edge is traced: whatever is smaller than a fit fits, and whatever is larger than a miss misses."""
        job = self.job.but(**changes)
        lengths = [
            length
            for length in _MAP_LENGTHS
            if length <= max(self.request.model.context_length or length, _MAP_LENGTHS[0])
        ]
        cells, column = [], 0
        for length in reversed(lengths):
            verdict = Verdict.FITS
            for index, batch in enumerate(_MAP_BATCHES):
                answer = None
                if index >= column and verdict is Verdict.FITS:
                    answer = self.advisor.attempt(job, {"batch_size": batch, "seq_len": length})
                    if answer is None:
                        break
                    verdict, column = answer.verdict, index + (answer.verdict is Verdict.FITS)
                elif verdict is Verdict.TIGHT:
                    verdict = Verdict.OOM
                cells.append(
                    Cell(
                        batch_size=batch,
                        seq_len=length,
                        verdict=verdict,
                        process_mib=answer and answer.predicted.process_mib,
                    )
                )
        return sorted(cells, key=lambda cell: (cell.seq_len, cell.batch_size))

    def _choice(self, title: str, changes: Changes, answer: Estimate) -> Choice:
        changes = {name: value for name, value in changes.items() if value != getattr(self.job, name)}
        speed, settings = _tokens_per_second(answer), self.settings
        hours = settings.tokens / speed / 3600 if settings.tokens and speed else None
        return Choice(
            title=title,
            changes=changes,
            options=self.request.fixed | changes,
            recipe_lines=self.request.recipe_lines(changes),
            job=answer.job,
            gpu=answer.gpu,
            process_mib=answer.predicted.process_mib,
            tokens_per_second=speed,
            hours=hours,
            cost=hours * settings.price_per_hour * answer.job.num_gpus
            if hours and settings.price_per_hour is not None
            else None,
        )


def _tokens_per_second(answer: Estimate) -> float | None:
    seconds = answer.predicted.step_seconds
    return answer.job.tokens_per_step / seconds if seconds else None
