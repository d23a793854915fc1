"""What a person has decided about images and classes.

`store` is the file. `matching` finds a decided file among today's images, and `verdicts` says what each
decision means for them. Training, the review page, the export and `rcal clean` all read `Verdicts`.
"""
