"""The paper's ablation and each part that rcal+ adds, from scratch on cifar10-lt with 40% noise.

python -m benchmarks.ablation DATA WORK
"""

from benchmarks.runs import packed, parser, print_table, scores

# Each row switches one more part on.
LADDER = {
    "`erm`": None,
    "+ MoCo (CL)": "contrastive",
    "+ sampled features (DC)": "calibration",
    "+ β term (REG)": "beta_term",
    "+ mixup = `rcal`": "mixup",
    "+ balanced loss": "balanced_loss",
    "+ audit": "audit",
    "+ pseudo-labels": "pseudo_labels",
    "+ prototypes = `rcal+`": "prototypes",
}
SCORES = ("balanced_top1", "many", "medium", "few")

if __name__ == "__main__":
    command = parser(__doc__)
    command.add_argument("--preset", default="cifar-cpu", help="`cifar10` is the paper's schedule, for a GPU")
    given = command.parse_args()
    shared = [
        *packed(given.data, given.work, "cifar10-lt", "noise40"),
        f"out={given.work / 'ablation'}",
        *given.settings,
    ]
    switches = [f"parts.{part}=true" for part in LADDER.values() if part]
    results = (
        scores(given.work, given.preset, *shared, "recipe=erm", *switches[:row]) for row in range(len(LADDER))
    )
    rows = (
        [title, *(result[name] for name in SCORES)] for title, result in zip(LADDER, results, strict=True)
    )
    print_table(["Recipe", "Balanced top-1", "Many", "Medium", "Few"], rows)
