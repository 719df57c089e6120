"""Format the results of a comparison as text."""

from talweg.lab.comparison.results import Entry, MeanStd, Results
from talweg.lab.output import format_columns


def format_results(results: Results) -> str:
    """Return the title, the table, its notes, and the code for the best optimizer."""
    paragraphs = [results.title, _format_table(results), "\n".join(_list_notes(results))]
    if results.best is not None:
        paragraphs.append(results.best.code)
    return "\n\n".join(filter(None, paragraphs))


def _format_table(results: Results) -> str:
    rows = [_format_row(results, entry) for entry in results]
    if not rows:
        return ""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    cells = [[row[heading] or "-" for heading in headings] for row in rows]
    return "\n".join(format_columns([headings, *cells], align_right=True))


def _list_notes(results: Results) -> list[str]:
    notes = []
    if any(len(entry.finite_runs) > 1 for entry in results):
        notes.append("Values are the mean ± the standard deviation over seeds.")
    elif len(results.entries) > 1:
        notes.append("With one seed, a small difference may be noise. Use --seeds 3 to detect ties.")
    if len(results.entries) > 1 and not any(entry.trials for entry in results):
        notes.append("The ranking holds for these learning rates. Use --tune to search for each rule's best.")
    if results.interrupted:
        notes.append("Interrupted: only the finished runs are shown.")
    for entry in results:
        if entry.diverged_count and entry.finite_runs:
            fraction = f"{entry.diverged_count} of {len(entry.runs)} runs"
            notes.append(f"{entry.spec.label} diverged in {fraction}; its values are from the others.")
    labels = [entry.spec.label for entry in results.best_entries]
    if len(labels) > 1:
        notes.append(f"Tie on validation loss, within the seeds' standard deviation: {'; '.join(labels)}")
        notes.append("The code below is for the first of these.")
    elif labels:
        notes.append(f"Lowest validation loss: {labels[0]}")
    elif results.entries:
        notes.append("Every rule diverged. Try smaller learning rates, or --tune.")
    return notes


def _format_row(results: Results, entry: Entry) -> dict[str, str]:
    """Return the cells of `entry` by heading. A cell that does not apply is empty."""
    accuracy_split = "test" if any(other.get_accuracy("test") for other in results) else "validation"
    seconds = entry.get_seconds_to_loss(results.common_loss)
    return {
        "rule": entry.spec.label,
        "runs": str(len(entry.runs)) if results.interrupted else "",
        "train loss": _format_metric(entry.get_loss("train")) if entry.finite_runs else "diverged",
        "validation loss": _format_metric(entry.get_loss("validation")),
        "test loss": _format_metric(entry.get_loss("test")),
        f"{accuracy_split} acc. %": _format_metric(entry.get_accuracy(accuracy_split), as_percentage=True),
        f"s to {results.common_loss or 0:.3g}": (
            "not reached" if entry.finite_runs and seconds is None else _format_metric(seconds)
        ),
        "step µs": f"{entry.step_us:,.0f}",
        "torch µs": f"{entry.torch_step_us:,.0f}" if entry.torch_step_us else "",
        "state": _format_byte_count(entry.state_bytes),
    }


def _format_metric(metric: MeanStd | None, as_percentage: bool = False) -> str:
    if metric is None:
        return ""
    mean = f"{100 * metric.mean:.2f}" if as_percentage else f"{metric.mean:#.3g}".removesuffix(".")
    if metric.std is None:
        return mean
    return f"{mean} ± {100 * metric.std:.2f}" if as_percentage else f"{mean} ± {metric.std:.2g}"


def _format_byte_count(byte_count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if byte_count >= size:
            return f"{byte_count / size:.1f} {unit}"
    return f"{byte_count} B"
