"""Find wrong labels, and images of no class, from embeddings. Those are "junk" here, "outliers" in outputs.

The terms in `evidence` score each row's classes without using that row's label. EM fits their weights, the
true class counts and a transition matrix T[true, given] to the given labels. `junk` adds an outcome beside
the K classes, and Bayes' rule gives each row's posterior over all K + 1. If there are `names`, they are one
more term for the classes, and one more piece of evidence for junk.

The terms are then refitted with doubtful rows weighted down. They never train on a suggested label: with
relabelling, rare classes drift into their large neighbors.
"""

from rcal_dist.method.audit.findings import Audit, apply_decisions
from rcal_dist.method.audit.names import Names
from rcal_dist.method.audit.revision import Reviser, revise
from rcal_dist.method.audit.run import Repeats, audit

MAX_CLASSES = 10_000

__all__ = ["MAX_CLASSES", "Audit", "Names", "Repeats", "Reviser", "apply_decisions", "audit", "revise"]
