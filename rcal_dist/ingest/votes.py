"""Several rows for one image, as from several annotators, make one sample."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from rcal_dist.data.dataset import DISPUTED, UNANIMOUS
from rcal_dist.ingest.listing import Sample


def one_sample_each(samples: Sequence[Sample]) -> list[Sample]:
    """With the commonest label, or the first of those. A verified row outvotes the others."""
    by_key = defaultdict(list)
    for place, sample in enumerate(samples):
        by_key[sample.key or place].append(sample)
    return [rows[0] if len(rows) == 1 else _elected(rows) for rows in by_key.values()]


def votes_in_words(samples: Sequence[Sample], rows: int) -> dict[str, str]:
    """For the source's description."""
    if rows == len(samples):
        return {}
    disputed = sum(sample.agreement == DISPUTED for sample in samples)
    text = f"{rows:,} rows name {len(samples):,} images"
    return {"repeats": f"{text}; {disputed:,} have differing labels, and take the commonest"}


def _elected(rows: list[Sample]) -> Sample:
    labelled = [row for row in rows if row.label]
    voters = [row for row in labelled if row.verified] or labelled or rows
    votes = Counter(row.label for row in voters)
    chosen = next(row for row in voters if row.label == votes.most_common(1)[0][0])
    if len(voters) < 2:
        return chosen
    return chosen._replace(
        agreement=UNANIMOUS if len(votes) == 1 else DISPUTED, verified=chosen.verified and len(votes) == 1
    )
