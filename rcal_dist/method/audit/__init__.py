"""Find wrong labels from embeddings.

Two closed-form classifiers score each row without using that row's label: the cosine to each
class's prototype, which is fair to rare classes, and ridge regression, which separates similar
ones. Their weighted sum gives p(true class | x). EM fits the weights, the true class counts and a transition matrix
T[true, given] to the given labels, and Bayes' rule gives q(true class | x, given label).
The classifiers are then refitted with doubtful rows weighted down. They never train on a suggested
label: with relabelling, rare classes drift into their large neighbors.
"""

from rcal_dist.method.audit.findings import Audit
from rcal_dist.method.audit.rounds import MAX_CLASSES, audit

__all__ = ["MAX_CLASSES", "Audit", "audit"]
