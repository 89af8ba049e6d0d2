"""Several models on the same rows: each one's score and paired gain over the first, as a table in several formats."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.dataset import select
from egocache.heads.runs.run import Run
from egocache.heads.scoring.metrics import Jackknife, Measurement, accuracy
from egocache.heads.scoring.models import OUT_OF_FOLD, Model, cache_split, score_split
from egocache.heads.scoring.scored_split import Rows, ScoredSplit, Unit, on_shared_examples
from egocache.support.digests import digest_json
from egocache.support.errors import InputError
from egocache.support.files import csv_bytes
from egocache.support.registry import name_of
from egocache.support.terminal import some, table

# Bare brackets and stars would be read as options of the end of the row before.
_LATEX_TEXT = str.maketrans(
    {character: rf"\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "`": r"\textasciigrave{}"}
)


@dataclass(frozen=True, kw_only=True)
class ComparedModel:
    """Scores are in percent: the mean and the sample standard deviation over seeds. Intervals are 95%."""

    name: str
    seeds: int = 0
    map: float | None = None
    map_sd: float | None = None
    map_interval: tuple[float, float] | None = None
    gain: float | None = None  # in mAP, over the first model
    interval: tuple[float, float] | None = None  # of the gain
    accuracy: float | None = None
    accuracy_sd: float | None = None
    published_map: float | None = None
    published_accuracy: float | None = None
    why_no_interval: str | None = None
    inputs: dict[str, str]  # the recipe of each role that was read
    runs: list[str]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    cache: str
    split: str
    unit: Unit = "utterance"
    unknown_speakers: bool = False  # whether speaker "-1" is kept
    shared_rows: int
    groups: int
    rows: list[ComparedModel]
    remarks: list[str]

    @property
    def caption(self) -> str:
        """All that a reader needs to tell what the numbers are."""
        split = "train, cross-validated by group" if self.split == OUT_OF_FOLD else self.split
        speakers = "with" if self.unknown_speakers else "without"
        sentences = [
            f"Scores in percent on {split}, per {self.unit}, {speakers} unknown speakers: "
            f"{self.shared_rows:,} rows in {self.groups:,} {'group' if self.groups == 1 else 'groups'}."
        ]
        if has_seeds := any(row.seeds > 1 for row in self.rows):
            sentences.append("Mean and standard deviation over seeds.")
        if len(self.rows) > 1:
            sentences.append("Gains in mAP are over the first row, and paired.")
        if any(row.map_interval for row in self.rows):
            seeds = " and the spread of seeds" if has_seeds else ""
            sentences.append(f"Intervals are 95%, from a jackknife over groups{seeds}.")
        sentences += dict.fromkeys(f"No interval: {row.why_no_interval}." for row in self.rows if row.why_no_interval)
        return " ".join([*sentences, *self.remarks])

    def describe(self) -> str:
        header, *rows = self._cells()
        inputs = (", ".join(row.inputs.values()) for row in self.rows)
        shown = table([*header, "Inputs"], ([*row, names] for row, names in zip(rows, inputs, strict=True)))
        return f"{shown}\n{self.caption}\nScored on the cache {self.cache}"

    def as_csv(self) -> bytes:
        records = [
            {name: value for name, value in vars(row).items() if not name.endswith(("interval", "inputs", "runs"))}
            | dict(zip(("map_low", "map_high"), row.map_interval or (None, None), strict=True))
            | dict(zip(("gain_low", "gain_high"), row.interval or (None, None), strict=True))
            | {"split": self.split, "unit": self.unit, "unknown_speakers": self.unknown_speakers}
            | {"inputs": " ".join(f"{role}={recipe}" for role, recipe in row.inputs.items())}
            for row in self.rows
        ]
        return csv_bytes(list(records[0]), [list(record.values()) for record in records])

    def as_markdown(self) -> bytes:
        header, *rows = ([_markdown_text(cell) for cell in row] for row in self._cells())
        lines = [f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows)]
        return f"{''.join(lines)}\n{_markdown_text(self.caption)}\n".encode()

    def as_latex(self) -> bytes:
        """A table that needs no package."""
        header, *rows = self._cells()
        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_latex_text(self.caption)}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
            r"\hline",
            " & ".join(map(_latex_text, header)) + r" \\",
            r"\hline",
            *(" & ".join([_latex_text(name), *map(_latex_numbers, numbers)]) + r" \\" for name, *numbers in rows),
            r"\hline",
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "".join(f"{line}\n" for line in lines).encode()

    def _cells(self) -> list[list[str]]:
        """The header, and then the rows. A column that would be empty is left out."""
        columns = [
            ["Model", *(row.name for row in self.rows)],
            ["Seeds", *(str(row.seeds) for row in self.rows)],
            ["mAP", *(_number(row.map, ".1f", row.map_sd) for row in self.rows)],
            ["95% interval", *(_range(row.map_interval, ".1f") for row in self.rows)],
            ["Gain", "", *(_number(row.gain, "+.1f") for row in self.rows[1:])],
            ["95% interval", *(_range(row.interval, "+.1f") for row in self.rows)],
            ["Accuracy", *(_number(row.accuracy, ".1f", row.accuracy_sd) for row in self.rows)],
            ["Published mAP", *(_number(row.published_map, ".2f") for row in self.rows)],
            ["Published accuracy", *(_number(row.published_accuracy, ".2f") for row in self.rows)],
        ]
        return [list(row) for row in zip(*(column for column in columns if any(column[1:])), strict=True)]


FORMATS = {".csv": Comparison.as_csv, ".md": Comparison.as_markdown, ".tex": Comparison.as_latex}


def with_scores(models: Sequence[ComparedModel], scores: Sequence[Sequence[Rows]]) -> list[ComparedModel]:
    """The models with their figures filled in. `scores` has each model's seeds, all on the same rows."""
    compared, baseline = list(models), None
    for position, seeds in enumerate(scores):
        if not seeds:  # all its runs failed
            continue
        jackknife = Jackknife.of(seeds[0].labels, [rows.scores for rows in seeds], seeds[0].groups)
        score, gain = jackknife.score(), jackknife.gain_over(baseline) if baseline else Measurement(None)
        if position == 0:
            baseline, gain = jackknife, Measurement(0.0)
        accuracies = [accuracy(rows.labels, rows.scores) for rows in seeds]
        has_spread = len(seeds) > 1 and score.value is not None
        compared[position] = replace(
            models[position],
            seeds=len(seeds),
            map=score.value,
            map_sd=stdev(jackknife.by_seed.tolist()) if has_spread else None,
            map_interval=score.interval,
            gain=gain.value,
            interval=gain.interval,
            accuracy=fmean(accuracies),
            accuracy_sd=stdev(accuracies) if has_spread else None,
            why_no_interval=score.why_no_interval,
        )
    return compared


def score_alike(
    models: Sequence[Model], cache: Cache, split: str, device: str, skip_incomplete: bool
) -> list[ScoredSplit]:
    """Each model's scores, for the utterances of known speakers that all of them scored."""
    scored = [
        # A file is compared on whatever it covers. A run with incomplete features needs the user's word.
        score_split([model], cache, split, device, skip_incomplete=skip_incomplete or not isinstance(model, Run))
        for model in models
    ]
    return [each.of_known_speakers() for each in on_shared_examples(scored)]


def compare(
    models: Sequence[Model], scored: Sequence[ScoredSplit], split: str, names: Sequence[str] = ()
) -> Comparison:
    """`scored` comes from `score_alike`. Runs that differ only in their seeds make one row."""
    cache, shared, families = scored[0].cache, set(scored[0].examples), by_seed(models)
    if names and len(names) != len(families):
        raise InputError(f"Give one --name for each of the {len(families)} rows: {some(names_of(models, families))}.")
    rows = [each.rows() for each in scored]
    remarks = list(dict.fromkeys(remark for each in scored for remark in each.remarks))
    wanted = select(cache, cache_split(split), labelled=True, unknown_speakers=False)
    if left_out := [example for example in wanted if example not in shared]:
        clips = some(sorted({example.clip for example in left_out}))
        remarks.append(f"{len(left_out):,} utterances lack a score from some model, and are left out for all: {clips}.")
    listed = [
        ComparedModel(name=name, inputs=scored[members[0]].inputs, runs=[str(models[m].path) for m in members])
        for name, members in zip(names or names_of(models, families), families, strict=True)
    ]
    return Comparison(
        cache=str(cache.store.root),
        split=split,
        shared_rows=len(rows[0].labels),
        groups=len(set(rows[0].groups.tolist())),
        rows=with_scores(listed, [[rows[member] for member in members] for members in families]),
        remarks=remarks,
    )


def by_seed(models: Sequence[Model]) -> list[list[int]]:
    """The models' positions, with runs that differ only in their seeds together, unless that leaves one row."""
    families: dict[object, dict[int, int]] = {}  # what they share -> seed -> position
    for position, model in enumerate(models):
        key, seed = str(position), 0
        if isinstance(model, Run):
            config, roles = model.config, model.recipes
            # Their data includes their inputs, however those were named.
            settings = {name: value for name, value in config.settings.items() if name not in roles}
            head = name_of(config.head), config.code, config.version
            key, seed = digest_json([head, settings, config.data, model.fold_count]), config.seed
        is_repeat = seed in families.get(key, ())  # a copy of a run is no further seed
        families.setdefault(position if is_repeat else key, {})[seed] = position
    if len(families) == 1:
        return [[position] for position in range(len(models))]
    return [list(members.values()) for members in families.values()]


def names_of(models: Sequence[Model], families: Sequence[Sequence[int]]) -> list[str]:
    """As much of each path as tells the models apart. Seeds are named by how their paths begin, as in `social-*`."""
    paths = [model.path.resolve() for model in models]
    folder = os.path.commonpath([path.parent for path in paths])
    short = [[str(paths[member].relative_to(folder)) for member in members] for members in families]
    stems = [os.path.commonprefix(each) for each in short]  # noqa: RUF071
    return [
        f"{stem}*" if len(each) > 1 and stem and stems.count(stem) == 1 else ", ".join(each)
        for each, stem in zip(short, stems, strict=True)
    ]


def _number(mean: float | None, style: str, sd: float | None = None) -> str:
    if mean is None:
        return ""
    return f"{mean:{style}}" if sd is None else f"{mean:{style}} ± {sd:.1f}"


def _range(interval: tuple[float, float] | None, style: str) -> str:
    return " to ".join(f"{end:{style}}" for end in interval or ())


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\|<>*_`\[\]&~$]", r"\\\g<0>", " ".join(text.split()))


def _latex_text(text: str) -> str:
    escaped = " ".join(text.split()).translate(_LATEX_TEXT)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # or two hyphens would become a dash


def _latex_numbers(cell: str) -> str:
    return " to ".join(f"${part}$" for part in cell.replace("±", r"\pm").split(" to ") if part)
