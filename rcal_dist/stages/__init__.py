"""One file a stage. Each ends with its `STAGE`, from which the plan and the dry run learn all they know."""
