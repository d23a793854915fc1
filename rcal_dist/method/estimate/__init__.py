"""Balanced accuracy without clean labels, from a model's logits for images that it did not train on.

`label_model` explains the given labels by the logits and a transition matrix. `imputation` draws each image's
true class from that, many times (multiple imputation, Rubin, 1987). `interval` scores the draws, and corrects
the score by images that a person has checked. `paired` tests the difference between two models.
`evident_noise` asks whether a test set's own labels are wrong.
"""
