"""Balanced accuracy without clean labels, from a model's logits for images that it did not train on.

`imputation` draws each image's true class from the audit's findings, many times (multiple imputation, Rubin,
1987). `splits` measures what the folds add or take away, and `unproven` finds the classes that cannot be
scored. `interval` scores the draws, and corrects the score by images that a person has checked.
`paired` tests the difference between two models. `evident_noise` asks whether a test set's labels are wrong.
"""
