"""What `histodg inspect` prints."""

import io
from dataclasses import dataclass
from pathlib import Path

from histodg._util.outputs import require_writable, write_output
from histodg._util.progress import counted
from histodg.audit.contact_sheet import draw_contact_sheet
from histodg.audit.duplicates import duplicate_sets
from histodg.audit.findings import findings
from histodg.config import Settings, load_settings
from histodg.errors import UserError
from histodg.plugins import load_plugins
from histodg.render.pages import dataset_title
from histodg.shards.current import current_index
from histodg.shards.index import Index
from histodg.shards.normalization import Normalization
from histodg.shards.reader import open_reader
from histodg.sources.fingerprint import Source, format_counts
from histodg.sources.listing import left_out_file
from histodg.sources.misread import require_read_correctly
from histodg.workspace import Workspace
from histodg.workspace.catalog import require_dataset

MOST_SAMPLES = 32


@dataclass
class _Audit:
    warnings: list[str]
    picture: bytes | None
    title: str
    """What the picture is called."""
    table: str = ""


def inspect_dataset(
    workspace: Workspace,
    name: str,
    *,
    output: str | Path | None = None,
    samples: int = 6,
    force: bool = False,
) -> str:
    """Describe a dataset and its faults, and draw its map or its contact sheet to `output`."""
    require_dataset(workspace, name)
    require_read_correctly(workspace, name)
    if not 1 <= samples <= MOST_SAMPLES:
        raise UserError(f"--samples cannot be {samples}. It must be between 1 and {MOST_SAMPLES}.")
    output = Path(output) if output else workspace.local / "inspect" / f"{name}.png"
    if output.suffix.lower() != ".png":
        raise UserError(f"The picture is a PNG. Give --output a name like {name}.png.")
    require_writable([output], force=force)
    settings = load_settings(workspace.params).changed({"dataset": name})
    load_plugins(workspace)
    variant = next(iter(settings.shards.variants), "macenko")
    normalization = Normalization.of(variant, settings.shards, workspace)
    index = current_index(workspace, name)
    if index.description.info.kind == "patches":
        audit = _of_patches(index, settings, normalization, samples)
    else:
        audit = _of_slides(workspace, index, settings)
    if audit.picture:
        write_output(output, audit.picture, force=force)
    parts, warnings = [_overview(index), audit.table], audit.warnings
    source = Source.read(workspace.source(name)) if workspace.source(name).is_file() else None
    if source and (count := source.left_out + len(source.skipped)):
        listed = left_out_file(workspace, name) if source.left_out else workspace.source(name)
        warnings.append(f"Skipped {counted(count, 'file')}: see {listed}.")
    if source and source.kind == "slides":
        from histodg.sources.slides.cutting import inspect_slides

        labels = (source.info.classes[label] for label in index.patches.label)
        tiles = zip(index.patches.origin, labels, strict=True)
        account, of_slides = inspect_slides(workspace, name, tiles)
        parts.append(account)
        warnings += of_slides
    parts += [f"warning: {text}" for text in warnings] or ["No warnings."]
    if audit.picture:
        parts.append(f"{audit.title}: {output}")
    return "\n\n".join(filter(None, parts))


def _of_patches(
    index: Index, settings: Settings, normalization: Normalization, samples: int
) -> _Audit:
    reader = open_reader(index)
    sheet = draw_contact_sheet(index, reader, normalization.build(), normalization.name, samples)
    sheet.save(encoded := io.BytesIO(), "PNG")
    warnings = findings(index, duplicate_sets(reader.image, len(index.patches)), settings.split)
    return _Audit(warnings, encoded.getvalue(), "Contact sheet")


def _of_slides(workspace: Workspace, index: Index, settings: Settings) -> _Audit:
    from histodg.audit.feature_map import draw_feature_map
    from histodg.audit.slide_findings import size_table, slide_findings
    from histodg.audit.slide_summaries import summarize

    summaries = summarize(workspace, index, settings)
    warnings = slide_findings(index, summaries) + findings(index, [], settings.split)
    title = f"Map of the slides, each by {summaries.meaning}"
    if not summaries.vectors:
        return _Audit(warnings, None, title)
    return _Audit(warnings, draw_feature_map(index, summaries), title, size_table(index, summaries))


def _overview(index: Index) -> str:
    info, patches = index.description.info, index.patches
    sizes = patches.groupby(["domain", "label"]).size().to_dict()
    grouped = patches[patches.group != ""]
    groups = grouped.groupby("domain").group.nunique().to_dict()
    groups_of_class = grouped.groupby(["domain", "label"]).group.nunique().to_dict()

    unit = "groups" if info.kind == "patches" else "patients"

    def table(numbers: dict[tuple[str, int], int], total: bool) -> str:
        counts = {
            domain: {name: numbers.get((domain, n), 0) for n, name in enumerate(info.strata)}
            for domain in info.domains
        }
        return format_counts(counts, {d: groups.get(d, 0) for d in counts}, total, unit)

    text = f"{dataset_title(info)}: {info.form}, {info.target.description}\n"
    text += table(sizes, total=True)
    if groups:
        text += f"\n\n{unit.title()} with each class:\n{table(groups_of_class, total=False)}"
    return text
